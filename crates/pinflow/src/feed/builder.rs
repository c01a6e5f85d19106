//! A feed's settings, and the two ways to start it.

use std::fmt;
use std::sync::Arc;

use super::state::FeedState;
use super::{Feed, Order};
use crate::{DType, Device, Result, Route, Source};

/// Describes a [`Feed`]. [`start`](Self::start) it if it owns its sources, and [`run`](Self::run)
/// it if it borrows them.
#[must_use = "a feed does nothing until it is started"]
pub struct FeedBuilder<'a> {
    pub(super) device: Device,
    pub(super) order: Order,
    pub(super) batch_size: usize,
    pub(super) drop_last: bool,
    pub(super) prefetch: Option<usize>,
    pub(super) cache: usize,
    pub(super) route: Option<Route>,
    pub(super) sources: Vec<(Arc<dyn Source + 'a>, DType)>,
}

impl Device {
    /// A feed of the records of `source`: its slices along the first axis.
    pub fn feed<'a>(&self, source: impl Source + 'a) -> FeedBuilder<'a> {
        let dtype = source.layout().dtype();
        self.feed_as(source, dtype)
    }

    /// Like [`feed`](Self::feed), converting to `dtype` on the way in.
    pub fn feed_as<'a>(&self, source: impl Source + 'a, dtype: DType) -> FeedBuilder<'a> {
        let builder = FeedBuilder {
            device: self.clone(),
            order: Order::default(),
            batch_size: 1,
            drop_last: false,
            prefetch: None,
            cache: 0,
            route: None,
            sources: Vec::new(),
        };
        builder.source_as(source, dtype)
    }
}

impl<'a> FeedBuilder<'a> {
    /// Adds a source with as many records, such as labels. Each batch has an array for each source.
    pub fn source(self, source: impl Source + 'a) -> Self {
        let dtype = source.layout().dtype();
        self.source_as(source, dtype)
    }

    /// Adds a source that is converted to `dtype` on the way in.
    pub fn source_as(mut self, source: impl Source + 'a, dtype: DType) -> Self {
        self.sources.push((Arc::new(source), dtype));
        self
    }

    /// Sets the order: an [`Order`], or a list of indices. By default it is one sequential pass.
    pub fn order(mut self, order: impl Into<Order>) -> Self {
        self.order = order.into();
        self
    }

    /// Sets the records in a batch, which are its first axis. The default is one.
    pub fn batch_size(mut self, records: usize) -> Self {
        self.batch_size = records;
        self
    }

    /// Leaves out the last batch of an epoch or a request, if it is short.
    pub fn drop_last(mut self, drop: bool) -> Self {
        self.drop_last = drop;
        self
    }

    /// Sets how many batches are on their way while the caller works on one. By default it is 2 to
    /// 16, by their size, or up to 32 with a cache. It is fewer where the device's memory budget
    /// has no room.
    pub fn prefetch(mut self, batches: usize) -> Self {
        self.prefetch = Some(batches);
        self
    }

    /// Keeps records on the device, in at most `bytes`, so that a later visit crosses no link.
    ///
    /// The memory is taken at the start, and no more than the whole set needs.
    pub fn cache(mut self, bytes: usize) -> Self {
        self.cache = bytes;
        self
    }

    /// Forces a route, instead of the one that measures best. Where it cannot be taken the data is
    /// staged, and the [report](Feed::report) says why.
    ///
    /// Without [`Route::Registered`], a feed registers only memory that it
    /// [owns](Source::owns_memory).
    pub fn route(mut self, route: Route) -> Self {
        self.route = Some(route);
        self
    }

    /// Starts the feed, lends it to `consume`, and returns once the sources are no longer in use.
    ///
    /// Batches may outlive the call. The feed cannot: afterwards it only gives an error.
    pub fn run<R>(self, consume: impl FnOnce(Feed) -> Result<R>) -> Result<R> {
        // SAFETY: only the lifetime changes. `scope` lives in this frame, where nobody can leak it,
        // and dropping it drops the sources, as a start that fails does.
        let erased = unsafe { std::mem::transmute::<Self, FeedBuilder<'static>>(self) };
        let mut scope = erased.start()?;
        let result = consume(scope.lend());
        drop(scope);
        result
    }
}

impl FeedBuilder<'static> {
    /// Checks the order, takes the cache's memory, and sets the first batches on their way.
    pub fn start(self) -> Result<Feed> {
        FeedState::new(self).map(Feed::new)
    }
}

impl fmt::Debug for FeedBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { order, batch_size, .. } = self;
        write!(f, "FeedBuilder({} sources, batches of {batch_size}, {order:?})", self.sources.len())
    }
}
