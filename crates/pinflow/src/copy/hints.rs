//! What a source or sink tells the engine about how it likes to be called.

/// How a [`Source`](crate::Source) or [`Sink`](crate::Sink) is best called.
///
/// The default is any range, from many threads at once, at a cost that may include I/O.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hints {
    pub(crate) granule: usize,
    pub(crate) serial: bool,
    pub(crate) in_memory: bool,
}

impl Hints {
    /// The default hints.
    pub const fn new() -> Self {
        Self { granule: 1, serial: false, in_memory: false }
    }

    /// Asks for ranges cut at multiples of `elements` where they can be: a compressed image, say.
    #[must_use]
    pub const fn with_granule(mut self, elements: usize) -> Self {
        self.granule = if elements == 0 { 1 } else { elements };
        self
    }

    /// Asks for ranges in the job's order, one at a time, and never on a shared worker thread.
    #[must_use]
    pub const fn with_serial(mut self, serial: bool) -> Self {
        self.serial = serial;
        self
    }

    /// Says that the cost is that of a copy by the CPU, not of I/O or decoding.
    #[must_use]
    pub const fn with_in_memory(mut self, in_memory: bool) -> Self {
        self.in_memory = in_memory;
        self
    }

    /// The number of elements, at least one, at whose multiples ranges are best cut.
    pub const fn granule(self) -> usize {
        self.granule
    }

    /// Whether ranges must come one at a time.
    pub const fn is_serial(self) -> bool {
        self.serial
    }

    /// Whether the cost is that of a copy by the CPU.
    pub const fn is_in_memory(self) -> bool {
        self.in_memory
    }
}

impl Default for Hints {
    fn default() -> Self {
        Self::new()
    }
}
