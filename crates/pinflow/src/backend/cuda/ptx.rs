//! Reads how many parameters a kernel declares in PTX, which older drivers cannot tell.

/// The number of parameters of `.entry name`, or `None` if the text does not plainly say.
pub(super) fn parameter_count(ptx: &str, name: &str) -> Option<usize> {
    let code = without_comments(ptx);
    let declaration = code.split(".entry").skip(1).find_map(|entry| {
        let rest = entry.trim_start().strip_prefix(name)?;
        rest.starts_with(|next: char| next.is_whitespace() || "({".contains(next)).then_some(rest)
    })?;
    let (list, _) = declaration.trim_start().strip_prefix('(')?.split_once(')')?;
    Some(list.matches(".param").count())
}

fn without_comments(mut text: &str) -> String {
    let mut code = String::new();
    while let Some(slash) = text.find('/') {
        code.push_str(&text[..slash]);
        code.push(' ');
        let rest = &text[slash + 1..];
        text = match rest.as_bytes().first() {
            Some(b'/') => rest.split_once('\n').map_or("", |(_, after)| after),
            Some(b'*') => rest[1..].split_once("*/").map_or("", |(_, after)| after),
            _ => rest,
        };
    }
    code + text
}

#[cfg(test)]
mod tests {
    use super::parameter_count;

    #[test]
    fn counts_the_named_kernel_only_and_skips_comments() {
        let ptx = "// .entry add(.param .u64 a)
            .visible .entry add_all(.param .u64 a) { ret; }
            .visible .entry add(
                .param .u64 .ptr .global .align 4 a, // (the input) .param
                /* .param .u32 old, */ .param .align 8 .b8 b[16]
            ) { ld.param.u64 %rd1, [a]; }
            .entry idle() { ret; }";
        let counts = ["add", "add_all", "idle", "ad"].map(|name| parameter_count(ptx, name));
        assert_eq!(counts, [Some(2), Some(1), Some(0), None]);
    }
}
