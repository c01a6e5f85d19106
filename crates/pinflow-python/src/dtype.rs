//! Element types as NumPy and the frameworks name them.

use pinflow::DType;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

/// NumPy's `dtype.kind`, or `None` for a type that NumPy lacks.
fn kind(dtype: DType) -> Option<char> {
    use DType::*;
    match dtype {
        Bool => Some('b'),
        U8 | U16 | U32 | U64 => Some('u'),
        I8 | I16 | I32 | I64 => Some('i'),
        F16 | F32 | F64 => Some('f'),
        C64 | C128 => Some('c'),
        _ => None,
    }
}

pub fn from_kind(letter: char, size: usize) -> Option<DType> {
    DType::ALL.iter().copied().find(|&dtype| dtype.size() == size && kind(dtype) == Some(letter))
}

/// The type's name in the array interfaces, such as `<f4`.
pub fn typestr(dtype: DType) -> Option<String> {
    let native = if cfg!(target_endian = "little") { '<' } else { '>' };
    let order = if dtype.size() == 1 { '|' } else { native };
    kind(dtype).map(|kind| format!("{order}{kind}{}", dtype.size()))
}

fn numpy_dtype<'py>(of: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    static DTYPE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    DTYPE.import(of.py(), "numpy", "dtype")?.call1((of,))
}

/// Reads a name, or a type of NumPy's, PyTorch's, CuPy's or JAX's.
pub fn parse(value: &Bound<'_, PyAny>) -> PyResult<DType> {
    let py = value.py();
    if let Ok(name) = value.cast::<PyString>() {
        let name = name.to_str()?;
        if matches!(name, "u8" | "i8") {
            return Err(PyTypeError::new_err(format!(
                "dtype {name:?} means 8 bytes to NumPy and 8 bits to others: write it in full, \
                 such as \"uint8\" or \"int64\""
            )));
        }
        if let Ok(dtype) = name.parse() {
            return Ok(dtype);
        }
    } else if value.get_type().module()? == "torch" {
        let name = value.str()?;
        return name.to_str()?.trim_start_matches("torch.").parse().map_err(|_| unsupported(value));
    }
    let dtype = numpy_dtype(value)?;
    let kind = dtype.getattr(intern!(py, "kind"))?.extract()?;
    match from_kind(kind, dtype.getattr(intern!(py, "itemsize"))?.extract()?) {
        Some(known) => Ok(known),
        None => dtype.getattr("name")?.extract::<&str>()?.parse().map_err(|_| unsupported(&dtype)),
    }
}

pub fn parse_optional(value: Option<&Bound<'_, PyAny>>) -> PyResult<Option<DType>> {
    value.map(parse).transpose()
}

fn unsupported(dtype: &Bound<'_, PyAny>) -> PyErr {
    PyTypeError::new_err(format!(
        "pinflow cannot move elements of type {dtype}: it takes bool, integers, floats of 8 to 64 \
         bits, complex64 and complex128"
    ))
}

pub fn check_conversion(from: DType, to: DType) -> PyResult<()> {
    from.check_conversion(to).map_err(|error| PyTypeError::new_err(error.to_string()))
}

/// The NumPy type, or its name where NumPy has none.
pub fn to_python(py: Python<'_>, dtype: DType) -> Bound<'_, PyAny> {
    to_numpy(py, dtype).unwrap_or_else(|_| PyString::new(py, dtype.name()).into_any())
}

/// The NumPy type. Those that NumPy lacks come from `ml_dtypes`.
pub fn to_numpy(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    if kind(dtype).is_some() {
        return numpy_dtype(&PyString::new(py, dtype.name()));
    }
    let found = py.import("ml_dtypes").and_then(|module| module.getattr(dtype.name()));
    numpy_dtype(&found.map_err(|_| {
        PyTypeError::new_err(format!(
            "NumPy has no {dtype}: install ml_dtypes, give framework=\"torch\", or convert with \
             dtype="
        ))
    })?)
}
