//! The mean and the maximum of all records. Only the result leaves the device.
//!
//! Small records are reduced in many lanes side by side, which are folded at the end. So a million
//! records of one element keep a GPU as busy as a few records of a million.
#![allow(unsafe_code)]

use pinflow::{Api, Array, DType, Device, Grid, Kernel, Layout, Queue, Result, Sink};

use crate::band::Band;
use crate::host;
use crate::passes::Passes;
use crate::program::{HostKernel, REDUCE, real_for, size_arg, type_arg};

/// Enough cells to keep a GPU busy. It is no power of two, so that a CPU that follows one lane uses
/// all of its cache.
const CELLS: usize = 120_000;
/// Few enough cells to stay in a core's cache.
const HOST_CELLS: usize = 4000;

pub struct Reduction {
    add: Kernel,
    fold: Kernel,
    finish: Kernel,
    /// The size of a cell, in `u64`.
    cell_words: usize,
    dtype: DType,
}

impl Reduction {
    pub fn mean(device: &Device, dtype: DType) -> Result<Self> {
        let (name, real) =
            if dtype.is_float() { ("mean", real_for(dtype)) } else { ("exact_mean", DType::F32) };
        Self::new(device, name, real, host::mean(dtype), 2, dtype)
    }

    pub fn max(device: &Device, dtype: DType) -> Result<Self> {
        Self::new(device, "max", DType::F32, host::max(dtype), 1, dtype)
    }

    fn new(
        device: &Device,
        name: &str,
        real: DType,
        [add, fold, finish]: [HostKernel; 3],
        cell_words: usize,
        dtype: DType,
    ) -> Result<Self> {
        let build = |stage, host| REDUCE.kernel(device, &format!("{name}_{stage}"), real, host);
        Ok(Self {
            add: build("add", add)?,
            fold: build("fold", fold)?,
            finish: build("finish", finish)?,
            cell_words,
            dtype,
        })
    }

    /// The state before the first row of `band`, for a job with `room` on the device.
    pub fn start<'a>(&'a self, queue: &'a Queue, band: &Band, room: usize) -> Result<State<'a>> {
        let device = queue.device();
        let wanted = if device.info().api == Api::Host { HOST_CELLS } else { CELLS };
        // Lanes take at most an eighth of the room.
        let cells = wanted.min(room / 8 / (self.cell_words * size_of::<u64>()));
        let lanes = (cells / band.width().max(1)).min(band.rows).max(1);
        let mut cells =
            device.array(Layout::new(DType::U64, &[lanes, band.width(), self.cell_words])?)?;
        queue.submit(cells.overwrite(), |stream, cells| stream.zero(cells))?;
        Ok(State { reduction: self, queue, cells, lanes, band: band.clone() })
    }

    pub fn run(&self, passes: &mut Passes<'_>, sink: &dyn Sink) -> Result<()> {
        let queue = passes.queue.clone();
        for band in passes.bands(real_for(self.dtype)) {
            let mut state = self.start(&queue, &band, passes.room)?;
            passes.visit(&band, |chunk| state.add(chunk))?;
            passes.write(&state.finish()?, &band, sink)?;
        }
        Ok(())
    }
}

/// A reduction under way.
pub struct State<'a> {
    reduction: &'a Reduction,
    queue: &'a Queue,
    cells: Array,
    lanes: usize,
    band: Band,
}

impl State<'_> {
    /// Takes in some whole rows of the band.
    pub fn add(&mut self, chunk: &Array) -> Result<()> {
        let width = self.lanes * self.band.width();
        self.queue.submit((self.cells.write(), chunk.read()), |stream, (cells, x)| {
            let dtype = type_arg(x.layout().dtype());
            let args = [cells.into(), size_arg(width), x.into(), size_arg(x.len()), dtype];
            // SAFETY: these are the kernel's parameters, and the state has `width` cells.
            unsafe { stream.launch(&self.reduction.add, Grid::linear(width.min(x.len())), &args) }
        })
    }

    /// The result: one row of the band.
    pub fn finish(self) -> Result<Array> {
        let Self { reduction, queue, mut cells, mut lanes, band } = self;
        let columns = band.width();
        let dtype = reduction.dtype;
        let mut result = queue.device().array(Layout::new(dtype, &[columns])?)?;
        queue.submit((cells.write(), result.overwrite()), |stream, (cells, out)| {
            while lanes > 1 {
                let count = lanes / 2 * columns;
                let offset = lanes.div_ceil(2) * columns;
                let args = [cells.into(), size_arg(count), size_arg(offset)];
                // SAFETY: these are the kernel's parameters, and `count + offset` cells exist.
                unsafe { stream.launch(&reduction.fold, Grid::linear(count), &args) }?;
                lanes = lanes.div_ceil(2);
            }
            let count = size_arg(columns);
            let records = size_arg(band.rows);
            let args = [cells.into(), out.into(), count, type_arg(dtype), records];
            // SAFETY: these are the kernel's parameters, and both arrays have `columns` entries.
            unsafe { stream.launch(&reduction.finish, Grid::linear(columns), &args) }
        })?;
        Ok(result)
    }
}
