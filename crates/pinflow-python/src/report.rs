//! `pinflow.Report`, and each thread's last report.

use std::cell::RefCell;

use pyo3::prelude::*;

use crate::place::Place;

/// What a job did, and why. ``str`` gives it as a sentence.
#[pyclass(frozen, module = "pinflow")]
#[derive(Clone)]
pub struct Report {
    place: &'static Place,
    inner: pinflow::Report,
}

thread_local!(static LAST: RefCell<Option<Report>> = const { RefCell::new(None) });

impl Report {
    pub fn new(place: &'static Place, inner: pinflow::Report) -> Self {
        Self { place, inner }
    }
}

/// Ends a job: keeps its report for [`last_report`], and warns of what the device has noticed.
pub fn keep(py: Python<'_>, place: &'static Place, report: pinflow::Report) -> PyResult<()> {
    LAST.set(Some(Report::new(place, report)));
    place.warn(py)
}

/// The report for two consecutive transfers.
pub fn sum(earlier: Option<pinflow::Report>, later: pinflow::Report) -> pinflow::Report {
    earlier.into_iter().fold(later, |later, earlier| earlier + later)
}

/// The report of this thread's last `upload`, `download`, `load`, `save` or `map` that crossed the
/// link.
#[pyfunction]
pub fn last_report() -> Option<Report> {
    LAST.with_borrow(Clone::clone)
}

#[pymethods]
impl Report {
    /// The device's name.
    #[getter]
    fn device(&self) -> String {
        self.place.name()
    }

    /// How many slices along the first axis it handled.
    #[getter]
    fn records(&self) -> usize {
        self.inner.records
    }

    /// The time that it took.
    #[getter]
    fn seconds(&self) -> f64 {
        self.inner.elapsed.as_secs_f64()
    }

    /// Bytes taken from sources, before conversion.
    #[getter]
    fn bytes_read(&self) -> usize {
        self.inner.bytes_read
    }

    /// Bytes that crossed the link to the device.
    #[getter]
    fn bytes_uploaded(&self) -> usize {
        self.inner.bytes_uploaded
    }

    /// Bytes that crossed the link from the device.
    #[getter]
    fn bytes_downloaded(&self) -> usize {
        self.inner.bytes_downloaded
    }

    /// The size on the device of the data that crossed the link, in either direction. With a wire
    /// form, it exceeds the bytes that crossed.
    #[getter]
    fn bytes_delivered(&self) -> usize {
        self.inner.bytes_delivered
    }

    /// The form of most uploaded bytes, or of most downloaded bytes if that is plain: "plain",
    /// "as-stored", "packed", "bitshuffle-lz4" or "gathered".
    #[getter]
    fn wire(&self) -> String {
        self.inner.wire.to_string()
    }

    /// Of the bytes that crossed, those that passed through pinflow's or the driver's staging.
    #[getter]
    fn bytes_staged(&self) -> usize {
        self.inner.bytes_staged
    }

    /// Records that a device cache served.
    #[getter]
    fn cache_hits(&self) -> usize {
        self.inner.cache_hits
    }

    /// The most pinned memory that pinflow has held in this process.
    #[getter]
    fn peak_pinned_bytes(&self) -> usize {
        self.inner.peak_pinned_bytes
    }

    /// The most memory that pinflow has held on the device.
    #[getter]
    fn peak_device_bytes(&self) -> usize {
        self.inner.peak_device_bytes
    }

    /// The route that most bytes took, such as ``"staged"`` or ``"direct"``.
    #[getter]
    fn route(&self) -> String {
        self.inner.route.to_string()
    }

    /// Why that route was chosen.
    #[getter]
    fn reason(&self) -> &str {
        self.inner.reason
    }

    /// What limited the speed: ``"source"``, ``"cpu-copy"``, ``"link"``, ``"kernel"`` or ``"sink"``.
    #[getter]
    fn bottleneck(&self) -> String {
        self.inner.bottleneck.to_string()
    }

    /// What would help against the bottleneck.
    #[getter]
    fn advice(&self) -> String {
        let advice = self.inner.advice();
        match self.inner.shuffle_block {
            Some(records) => format!("{advice}: give shuffle_block={records}"),
            None => advice,
        }
    }

    fn __add__(&self, later: &Self) -> Self {
        Self::new(later.place, self.inner.clone() + later.inner.clone())
    }

    /// Makes it the result of this thread's `last_report`.
    fn _keep(&self) {
        LAST.set(Some(self.clone()));
    }

    fn __str__(&self) -> String {
        let text = format!("{}: {}", self.place.name(), self.inner);
        text.replace(&self.inner.advice(), &self.advice())
    }

    fn __repr__(&self) -> String {
        format!("<pinflow.Report: {}>", self.__str__())
    }
}
