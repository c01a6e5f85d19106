//! `pack`.

use std::sync::Arc;

use pyo3::prelude::*;

use crate::conversion::Conversion;
use crate::error::OrRaise;
use crate::input::Input;
use crate::packed::Packed;
use crate::place::Place;
use crate::shutdown::ActiveCall;
use crate::signals::SignalCheck;
use crate::sliced::AccessPattern;

/// Pack data that is sent again and again, without loss, into pinned memory.
///
/// Only the packed bytes then cross the link, and a kernel unpacks them. Floats pack by their
/// exponents, and integers by their range. ``array`` is any source of a `Feed`, and is not kept.
/// ``device`` is the one that the memory is pinned for, as for `upload`.
#[pyfunction]
#[pyo3(signature = (array, device=None))]
pub fn pack(array: &Bound<'_, PyAny>, device: Option<&Bound<'_, PyAny>>) -> PyResult<Packed> {
    let _call = ActiveCall::begin()?;
    let py = array.py();
    let place = Place::of(py, device, None)?;
    let input = Input::of(array)?;
    input.wait_until_filled(py, place, None)?;
    let conversion = Conversion::to(input.layout().dtype());
    let source = input.into_source(conversion, AccessPattern::InOrder);
    let packed = py.detach(|| place.device.pack(&SignalCheck::new().over(&source))).or_raise()?;
    place.warn(py)?;
    Ok(Packed(Arc::new(packed)))
}
