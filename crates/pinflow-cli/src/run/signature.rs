//! What a user's kernel declares. A kernel for `float` that is given bytes would run past its
//! arrays, and no driver checks that. Whatever this module cannot tell, it lets pass.

use pinflow::DType;

/// Each element type's names in OpenCL C and CUDA C.
const NAMES: [(DType, &[&str]); 12] = [
    (DType::U8, &["unsigned char", "uchar", "uint8_t"]),
    (DType::I8, &["signed char", "char", "int8_t"]),
    (DType::U16, &["unsigned short", "ushort", "uint16_t", "unsigned short int"]),
    (DType::I16, &["short", "int16_t", "short int"]),
    (DType::U32, &["unsigned int", "uint", "uint32_t", "unsigned"]),
    (DType::I32, &["int", "int32_t"]),
    (DType::U64, &["unsigned long", "ulong", "uint64_t", "unsigned long long"]),
    (DType::I64, &["long", "int64_t", "long long"]),
    (DType::F16, &["half", "__half"]),
    (DType::BF16, &["__nv_bfloat16", "nv_bfloat16"]),
    (DType::F32, &["float"]),
    (DType::F64, &["double"]),
];

const QUALIFIERS: [&str; 7] =
    ["const", "volatile", "global", "__global", "constant", "__constant", "__restrict__"];

/// A source's words and punctuation, without its comments.
pub struct Tokens<'a>(Vec<&'a str>);

impl<'a> Tokens<'a> {
    pub fn of(mut source: &'a str) -> Self {
        let in_word = |c: char| c.is_alphanumeric() || c == '_';
        let mut tokens = Vec::new();
        while let Some(first) = source.chars().next() {
            let len = match source.get(..2) {
                Some("//") => source.find('\n'),
                Some("/*") => source[2..].find("*/").map(|end| end + 4),
                _ if in_word(first) => source.find(|c| !in_word(c)),
                _ => Some(first.len_utf8()),
            };
            let token;
            (token, source) = source.split_at(len.unwrap_or(source.len()));
            if !first.is_whitespace() && (first != '/' || token == "/") {
                tokens.push(token);
            }
        }
        Self(tokens)
    }

    /// The parameters of `process`, if it is declared in one way only.
    pub fn parameters(&self) -> Option<Vec<&[&'a str]>> {
        let starts = self.0.windows(2).enumerate().filter(|(_, pair)| pair == &["process", "("]);
        let mut lists = starts.map(|(at, _)| self.0[at + 2..].split(|&token| token == ")").next());
        let list = lists.next()??;
        let plain = !list.contains(&"(") && lists.all(|other| other == Some(list));
        plain.then(|| list.split(|&token| token == ",").collect())
    }

    pub fn mentions(&self, name: &str) -> bool {
        self.0.contains(&name)
    }

    /// Whether `name` is used as a type, and the source does not say what that is. Unlike `u64`, a
    /// `T` outside the parameters may well be a variable or a template's own.
    pub fn leaves_open(&self, name: &str) -> bool {
        let is_type =
            |parameter: &&[&str]| parameter.split_last().is_some_and(|p| p.1.contains(&name));
        let in_parameters = self.parameters().is_some_and(|all| all.iter().any(is_type));
        let elsewhere = name == "u64" && self.mentions(name) && !self.mentions("include");
        (in_parameters || elsewhere) && self.definitions(name).next().is_none()
    }

    /// The element type that a pointer parameter declares.
    pub fn pointee(&self, parameter: &[&str]) -> Option<DType> {
        let words = &parameter[..parameter.iter().position(|&token| token == "*")?];
        named(words).or_else(|| {
            let alias = words.iter().find(|word| !QUALIFIERS.contains(word))?;
            let mut definitions = self.definitions(alias);
            definitions.next().filter(|_| definitions.next().is_none()).and_then(named)
        })
    }

    /// The words of each `typedef`, `using` or `#define` of `name`.
    fn definitions(&self, name: &str) -> impl Iterator<Item = &[&'a str]> {
        let is_type_word = |word: &&&str| {
            NAMES.iter().flat_map(|row| row.1).any(|name| name.split(' ').any(|w| w == **word))
        };
        let places = (0..self.0.len()).filter(move |&at| self.0[at] == name);
        places.filter_map(move |at| match self.0.split_at(at) {
            ([.., "define"], [_, rest @ ..]) | ([.., "using"], [_, "=", rest @ ..]) => {
                Some(&rest[..rest.iter().take_while(is_type_word).count()])
            }
            (before, [_, ";", ..]) => {
                let start = before.iter().rposition(|&token| matches!(token, "typedef" | ";"))?;
                (before[start] == "typedef").then(|| &before[start + 1..])
            }
            _ => None,
        })
    }
}

fn named(words: &[&str]) -> Option<DType> {
    let words: Vec<_> = words.iter().copied().filter(|word| !QUALIFIERS.contains(word)).collect();
    let name = words.join(" ");
    NAMES.iter().find(|(_, names)| names.contains(&&*name)).map(|row| row.0)
}

/// The type that stands for `dtype` in a kernel, without any header.
pub fn c_name(dtype: DType, cuda: bool) -> &'static str {
    match dtype {
        DType::U64 if cuda => "unsigned long long",
        DType::I64 if cuda => "long long",
        DType::F16 if !cuda => "half",
        DType::F16 | DType::BF16 => "unsigned short",
        DType::C64 => "float2",
        DType::C128 => "double2",
        _ => NAMES.iter().find(|row| row.0 == dtype).map_or("unsigned char", |row| row.1[0]),
    }
}

/// Whether a kernel for `declared` elements can mean `dtype`. It may handle as bits those types
/// that C has no name for.
pub fn accepts(declared: DType, dtype: DType) -> bool {
    let as_bits = !dtype.is_arithmetic() || matches!(dtype, DType::F16 | DType::BF16);
    let is_bits = matches!(declared, DType::U8 | DType::I8 | DType::U16 | DType::I16 | DType::U64);
    declared == dtype || as_bits && is_bits && declared.size() == dtype.size()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn declared(source: &str) -> Option<DType> {
        let tokens = Tokens::of(source);
        tokens.pointee(tokens.parameters()?[0])
    }

    #[test]
    fn the_element_type_is_found_through_comments_qualifiers_and_aliases() {
        let cases = [
            ("// process(int *a)\nvoid process(__global const float *a)", Some(DType::F32)),
            ("void process(/* é, */ unsigned short const* __restrict__ a)", Some(DType::U16)),
            ("typedef unsigned char T; void process(const T *a)", Some(DType::U8)),
            ("#define T double\nkernel void process(global T *a)", Some(DType::F64)),
            ("using T = long long; void process(T *a)", Some(DType::I64)),
            ("#if A\ntypedef int T;\n#else\ntypedef float T;\n#endif\nvoid process(T *a)", None),
            ("void process(float4 *a)", None),
            ("void process(", None),
        ];
        for (source, dtype) in cases {
            assert_eq!(declared(source), dtype, "{source}");
        }
    }

    #[test]
    fn only_a_type_that_the_source_does_not_define_is_left_open() {
        let open = |source| Tokens::of(source).leaves_open("T");
        assert!(open("void process(const T *in, u64 n) { T x = *in; }"));
        assert!(!open("typedef float T; void process(const T *in)"));
        assert!(!open("constant float T = 300; void process(const float *in)"));
        assert!(Tokens::of("void process(float *in, ulong n) { u64 i; }").leaves_open("u64"));
    }
}
