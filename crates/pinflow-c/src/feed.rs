//! Batches on the device in any order, prefetched and cached.

use std::mem::MaybeUninit;
use std::ptr::{NonNull, null, null_mut};

use pinflow::{Batch, Error, Feed, Order, Position, Route};

use crate::arguments::{Versioned, create, list, nonzero, read_options, required, write_result};
use crate::array::pinflow_array;
use crate::device::pinflow_device;
use crate::guarded::{Guarded, Writer};
use crate::report::pinflow_report;
use crate::status::{Failure, Result, call, destroy, pinflow_status};
use crate::view::{pinflow_input, sources};

/// Which records a feed visits.
pub type pinflow_order = u32;

/// Order: every record, first to last.
pub const PINFLOW_SEQUENTIAL: pinflow_order = 0;
/// Order: every record once, in another order each epoch, which depends only on `seed`.
pub const PINFLOW_SHUFFLED: pinflow_order = 1;
/// Order: exactly `indices`, which may repeat.
pub const PINFLOW_LISTED: pinflow_order = 2;
/// Order: those that `pinflow_feed_request` asks for while the feed runs.
pub const PINFLOW_REQUESTED: pinflow_order = 3;

/// How a feed's records reach the device. Where a route cannot be taken, they are staged.
pub type pinflow_route = usize;

/// Route: direct from pinned memory, in place where the device shares memory, and otherwise staged.
pub const PINFLOW_ROUTE_AUTOMATIC: pinflow_route = 0;
/// Route: through the staging ring, even from pinned memory.
pub const PINFLOW_ROUTE_STAGED: pinflow_route = 1;
/// Route: straight from memory that is already pinned.
pub const PINFLOW_ROUTE_DIRECT: pinflow_route = 2;
/// Route: straight from the inputs, each pinned as one range until the feed is destroyed.
pub const PINFLOW_ROUTE_REGISTERED: pinflow_route = 3;
/// Route: into the kernel's own buffer, on a device that shares the host's memory.
pub const PINFLOW_ROUTE_IN_PLACE: pinflow_route = 4;

/// Gives batches of records on the device, with the next ones always on their way.
pub struct pinflow_feed(Guarded<Running>);

struct Running {
    /// Absent only while it is dropped.
    feed: Option<Feed>,
    inputs: usize,
    /// Those of the last batch.
    indices: Vec<usize>,
    /// What ended the feed early, which must not later pass for its end.
    failure: Option<Error>,
}

impl Running {
    fn feed(&mut self) -> Result<&mut Feed> {
        required(self.feed.as_mut(), "feed")
    }

    fn next(&mut self) -> Result<Option<Batch>> {
        if let Some(error) = &self.failure {
            return Err(error.clone().into());
        }
        let batch = self.feed()?.next().transpose();
        Ok(batch.inspect_err(|error| self.failure = Some(error.clone()))?)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Unlike a drop, this always waits until the caller's memory is no longer read.
        self.feed.take().into_iter().for_each(Feed::close);
    }
}

/// A place in a feed's order, to save with a checkpoint and to resume from.
#[repr(C)]
pub struct pinflow_position {
    /// The epoch, from zero.
    pub epoch: usize,
    /// How many visits of that epoch come before it, in this rank's share.
    pub offset: usize,
}

/// What a feed gives, and in which order.
#[repr(C)]
pub struct pinflow_feed_options {
    /// Set it to `sizeof(pinflow_feed_options)`.
    pub struct_size: usize,
    /// One or more inputs with the same number of records, such as images and their labels. Their
    /// memory stays allocated and unchanged until the feed is destroyed.
    pub inputs: *const pinflow_input,
    /// How many inputs there are.
    pub input_count: usize,
    /// The kind of order.
    pub order: pinflow_order,
    /// Whether to leave out the last batch of an epoch or a request, if it is short.
    pub drop_last: bool,
    /// The seed of `PINFLOW_SHUFFLED`.
    pub seed: u64,
    /// The records of `PINFLOW_LISTED`. The list is copied.
    pub indices: *const usize,
    /// How many indices there are.
    pub index_count: usize,
    /// The passes through the order: by default one. `SIZE_MAX` never ends.
    pub epochs: usize,
    /// The records in a batch: by default one.
    pub batch_size: usize,
    /// The batches that are on their way: by default 2 to 16, by their size.
    pub prefetch: usize,
    /// The bytes of device memory in which to keep records, so that a later visit crosses no link.
    pub cache: usize,
    /// Which share of the order this process takes, from zero.
    pub rank: usize,
    /// How many disjoint, equally long shares there are: by default one.
    pub world_size: usize,
    /// The route. The feed pins its inputs only with `PINFLOW_ROUTE_REGISTERED`.
    pub route: pinflow_route,
    /// How many consecutive records `PINFLOW_SHUFFLED` keeps together, so that they are one read
    /// of a slow disk: by default one.
    pub block: usize,
    /// Where to start. What comes before is skipped without being read.
    pub resume: pinflow_position,
}

// SAFETY: zero suits each field, and the last has eight bytes.
unsafe impl Versioned for pinflow_feed_options {
    const NAME: &str = "pinflow_feed_options";
    const FIRST_SIZE: usize = 104;
}

impl pinflow_feed_options {
    /// # Safety
    /// `indices` is as long as it says.
    unsafe fn order(&self) -> Result<Order> {
        // SAFETY: the caller's promise is passed on.
        let indices = unsafe { list(self.indices, self.index_count, "indices") }?;
        if self.block > 1 && self.order != PINFLOW_SHUFFLED {
            return Err(Failure::invalid("`block` needs the order PINFLOW_SHUFFLED"));
        }
        let order = match self.order {
            PINFLOW_LISTED => Order::listed(indices),
            _ if !indices.is_empty() => {
                return Err(Failure::invalid("`indices` need the order PINFLOW_LISTED"));
            }
            PINFLOW_SEQUENTIAL => Order::sequential(),
            PINFLOW_SHUFFLED => Order::shuffled_blocks(self.seed, self.block.max(1)),
            PINFLOW_REQUESTED => Order::requested(),
            other => return Err(Failure::invalid(format!("{other} is not an order"))),
        };
        let order = order.resume(Position { epoch: self.resume.epoch, offset: self.resume.offset });
        Ok(order.epochs(self.epochs.max(1)).shard(self.rank, self.world_size.max(1)))
    }

    fn route(&self) -> Result<Option<Route>> {
        Ok(Some(match self.route {
            PINFLOW_ROUTE_AUTOMATIC => return Ok(None),
            PINFLOW_ROUTE_STAGED => Route::Staged,
            PINFLOW_ROUTE_DIRECT => Route::Direct,
            PINFLOW_ROUTE_REGISTERED => Route::Registered,
            PINFLOW_ROUTE_IN_PLACE => Route::InPlace,
            other => return Err(Failure::invalid(format!("{other} is not a route"))),
        }))
    }
}

/// Checks the order, takes the cache's memory, and sets the first batches on their way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_feed_start(
    device: Option<&pinflow_device>,
    options: *const pinflow_feed_options,
    out: Option<&mut MaybeUninit<*mut pinflow_feed>>,
) -> pinflow_status {
    create(out, || {
        let device = &required(device, "device")?.0;
        // SAFETY: the caller vouches for the options, and for the memory until the feed is closed.
        let (sources, order, options) = unsafe {
            let options = read_options(options)?;
            (sources(options.inputs, options.input_count)?, options.order()?, options)
        };
        let mut sources = sources.into_iter();
        let (first, dtype) =
            sources.next().ok_or_else(|| Failure::invalid("a feed needs an input"))?;
        let mut builder = sources
            .fold(device.feed_as(first, dtype), |feed, (next, dtype)| feed.source_as(next, dtype))
            .order(order)
            .batch_size(options.batch_size.max(1))
            .drop_last(options.drop_last)
            .cache(options.cache);
        if let Some(batches) = nonzero(options.prefetch) {
            builder = builder.prefetch(batches);
        }
        if let Some(route) = options.route()? {
            builder = builder.route(route);
        }
        let feed = Some(builder.start()?);
        let inputs = options.input_count;
        let running = Running { feed, inputs, indices: Vec::new(), failure: None };
        Ok(pinflow_feed(Guarded::new("feed", running)))
    })
}

/// Gives the next batch, as a new array for each of the feed's `count` inputs. They are yours to
/// keep, change, or destroy right after a launch.
///
/// `records` gets the batch's true length. When none is left it is zero, and the arrays are NULL.
/// `indices`, unless NULL, gets the list of its records, valid until the next call. A batch that fails
/// ends the feed, and every later call gives the same error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_feed_next(
    feed: *mut pinflow_feed,
    arrays: *mut *mut pinflow_array,
    count: usize,
    records: Option<&mut MaybeUninit<usize>>,
    indices: Option<&mut MaybeUninit<*const usize>>,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let feed = unsafe { feed.as_ref() };
    call(|| {
        let records = required(records, "records")?.write(0);
        let indices = indices.map(|indices| indices.write(null()));
        let arrays = required(NonNull::new(arrays), "arrays")?;
        // SAFETY: the caller has room for `count` handles.
        let put = |index, array| unsafe { arrays.add(index).write(array) };
        (0..count).for_each(|index| put(index, null_mut()));
        let mut running = required(feed, "feed")?.0.write(Writer::Call)?;
        if count != running.inputs {
            let message = format!("the feed has {} inputs, not {count}", running.inputs);
            return Err(Failure::invalid(message));
        }
        let Some(batch) = running.next()? else { return Ok(()) };
        batch.indices().clone_into(&mut running.indices);
        *records = running.indices.len();
        indices.into_iter().for_each(|indices| *indices = running.indices.as_ptr());
        for (index, array) in batch.into_arrays().into_iter().enumerate() {
            put(index, Box::into_raw(Box::new(pinflow_array::new(array))));
        }
        Ok(())
    })
}

/// Asks a feed of `PINFLOW_REQUESTED` for these records next, and sets them on their way. A bad
/// index refuses the whole request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_feed_request(
    feed: *mut pinflow_feed,
    indices: *const usize,
    count: usize,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let feed = unsafe { feed.as_ref() };
    call(|| {
        let mut running = required(feed, "feed")?.0.write(Writer::Call)?;
        // SAFETY: the caller vouches for the list.
        Ok(running.feed()?.request(unsafe { list(indices, count, "indices") }?)?)
    })
}

/// Tells where the next batch starts, or after an error the one that failed.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_feed_position(
    feed: Option<&pinflow_feed>,
    position: Option<&mut MaybeUninit<pinflow_position>>,
) -> pinflow_status {
    call(|| {
        let mut running = required(feed, "feed")?.0.write(Writer::Call)?;
        let Position { epoch, offset } = Feed::position(running.feed()?);
        required(position, "position")?.write(pinflow_position { epoch, offset });
        Ok(())
    })
}

/// Tells what the feed has done so far. The bytes include those of batches on their way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_feed_report(
    feed: Option<&pinflow_feed>,
    report: *mut pinflow_report,
) -> pinflow_status {
    call(|| {
        let mut running = required(feed, "feed")?.0.write(Writer::Call)?;
        required(NonNull::new(report), "report")?;
        // SAFETY: the caller vouches for the report.
        unsafe { write_result(report, || Ok(running.feed()?.report().into())) }
    })
}

/// Cancels what is on its way, and returns once the inputs' memory is unpinned and no longer read.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_feed_destroy(feed: Option<Box<pinflow_feed>>) {
    destroy(feed);
}
