//! The backprojection kernel in its three forms, and the views that it reads.
//!
//! [`Store::add_to`] is the only launch. It checks every range that the kernel relies on.
#![allow(unsafe_code)]

use std::ops::Range;

use pinflow::{Arg, Array, Buffer, DType, Device, Error, Grid, Images, Kernel};
use pinflow::{Layout, Queue, Region, Result};

use crate::geometry::Centred;
use crate::{Volume, cpu};

const SOURCE: &str = include_str!("../kernels/backproject.cu");
/// The voxels of a tile along x, y and z.
pub(crate) const TILE: [usize; 3] = [16, 8, 8];
/// The threads of a tile, and the most views in a launch.
const THREADS: usize = TILE[0] * TILE[1];

/// What a launch adds its views to.
pub(crate) const FROM_ZERO: i32 = 0;
pub(crate) const IN_PLACE: i32 = 1;
pub(crate) const FROM_SUMS: i32 = 2;

/// The kernel's last argument. Its source describes the fields.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Launch {
    pub size: [i32; 3],
    pub width: i32,
    pub height: i32,
    pub first_view: i32,
    pub views: i32,
    pub first_z: i32,
    pub end_z: i32,
    pub start: i32,
    pub sums_z: i32,
}

// SAFETY: it is integers alone, with no padding.
unsafe impl bytemuck::Zeroable for Launch {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Launch {}

/// A compiled kernel, and whether it reads textures.
#[derive(Clone, Debug)]
pub(crate) struct Program {
    kernel: Kernel,
    /// The threads of a block, which divide those of a tile.
    block: usize,
    pub textures: bool,
}

impl Program {
    /// Builds the kernel for the largest blocks that the device takes. The device caches the builds.
    pub fn new(device: &Device, textures: bool) -> Result<Self> {
        let (ptx, define) = match textures {
            true => (include_str!("../kernels/texture.ptx"), "#define TEXTURE\n"),
            false => (include_str!("../kernels/exact.ptx"), ""),
        };
        let mut block = THREADS;
        loop {
            let code = format!("{define}#define PARTS {}\n{SOURCE}", THREADS / block);
            let source = pinflow::portable_kernel("backproject", &code).host(cpu::launch);
            let kernel = device.kernel(&if block == THREADS { source.ptx(ptx) } else { source })?;
            let most = kernel.max_block().max(1);
            if block <= most {
                return Ok(Self { kernel, block, textures });
            }
            block = 1 << most.ilog2();
        }
    }
}

enum Pixels {
    Images(Images),
    Array(Array),
}

/// What the views of a launch are added to.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    Zero,
    /// What the output holds already.
    Output,
    /// Slices that begin with this one.
    Sums(&'a Array, usize),
}

/// Views on the device that wait to be backprojected, with their matrices.
pub(crate) struct Store {
    queue: Queue,
    program: Program,
    volume: Volume,
    /// Its capacity, and a view's height and width.
    shape: [usize; 3],
    pixels: Pixels,
    matrices: Vec<Centred>,
    /// The matrices, once a launch has needed them.
    uploaded: Option<Buffer<f32>>,
}

impl Store {
    pub fn new(
        queue: &Queue,
        program: &Program,
        volume: Volume,
        shape: [usize; 3],
    ) -> Result<Self> {
        let pixels = match program.textures {
            true => Pixels::Images(queue.device().images(shape)?),
            false => Pixels::Array(queue.device().array(Layout::new(DType::F32, &shape)?)?),
        };
        let queue = queue.clone();
        let program = program.clone();
        Ok(Self { queue, program, volume, shape, pixels, matrices: Vec::new(), uploaded: None })
    }

    pub fn len(&self) -> usize {
        self.matrices.len()
    }

    pub fn clear(&mut self) {
        self.matrices.clear();
        self.uploaded = None;
    }

    /// Appends `views`, which has one for each matrix.
    pub fn append(&mut self, views: &Array, matrices: &[Centred]) -> Result<()> {
        let first = self.len();
        let view_len = self.shape[1] * self.shape[2];
        if views.len() != matrices.len() * view_len {
            let message = format!("{} is not {} views", views.layout(), matrices.len());
            return Err(Error::invalid(message));
        }
        match &mut self.pixels {
            Pixels::Images(images) => self.queue.copy_to_images(views, images, first)?,
            Pixels::Array(all) => {
                self.queue.submit((views.read(), all.write()), |s, (from, to)| {
                    s.copy(from, to, Region::new(from.len()).to(first * view_len))
                })?
            }
        }
        self.matrices.extend(matrices);
        self.uploaded = None;
        Ok(())
    }

    /// Sends the matrices ahead, which the next launch would otherwise do.
    pub fn upload_matrices(&mut self) -> Result<()> {
        if self.uploaded.is_none() {
            // One size serves every launch, so the pool always has a block to give.
            let mut buffer = self.queue.device().buffer(12 * self.shape[0])?;
            buffer.upload_at(0, self.matrices.as_flattened().as_flattened())?;
            self.uploaded = Some(buffer);
        }
        Ok(())
    }

    /// Enqueues the work that leaves `start` plus all views in the first slices of `out`, which
    /// stand for `slices` of the volume.
    pub fn add_to(
        &mut self,
        start: Start<'_>,
        out: &mut Array,
        slices: Range<usize>,
    ) -> Result<()> {
        let [x, y, z] = self.volume.size();
        let [_, height, width] = self.shape;
        let holds = |array: &Array, first: usize| {
            let room = array.layout().bytes() / (x * y * size_of::<f32>());
            first <= slices.start && slices.end <= z.min(first + room)
        };
        let (mut start, sums, sums_z) = match start {
            Start::Zero => (FROM_ZERO, None, 0),
            Start::Output => (IN_PLACE, None, 0),
            Start::Sums(sums, first) => (FROM_SUMS, Some(sums), first),
        };
        if !holds(out, slices.start) || sums.is_some_and(|sums| !holds(sums, sums_z)) {
            return Err(Error::invalid(format!("slices {slices:?} lie outside their arrays")));
        }
        self.upload_matrices()?;
        let views = match &self.pixels {
            Pixels::Images(images) => images.read(),
            Pixels::Array(array) => array.read(),
        };
        let others = self.uploaded.iter().map(|matrices| &**matrices).chain(sums);
        let uses = (out.write(), views, others.map(Array::read).collect::<Vec<_>>());
        let layers = slices.end.div_ceil(TILE[2]) - slices.start / TILE[2];
        let threads = [x.div_ceil(TILE[0]) * THREADS, y.div_ceil(TILE[1]), layers];
        let grid = Grid::blocks(threads, [self.program.block, 1, 1]);
        self.queue.submit(uses, |stream, (out, views, others)| {
            let matrices = others[0];
            let sums = others[others.len() - 1];
            for first_view in (0..self.len().max(1)).step_by(THREADS) {
                let launch = Launch {
                    size: [x, y, z].map(|side| side as i32),
                    width: width as i32,
                    height: height as i32,
                    first_view: first_view as i32,
                    views: THREADS.min(self.len() - first_view) as i32,
                    first_z: slices.start as i32,
                    end_z: slices.end as i32,
                    start: std::mem::replace(&mut start, IN_PLACE),
                    sums_z: sums_z as i32,
                };
                let [out, sums, views, matrices] = [out, sums, views, matrices].map(Arg::from);
                let args = [out, sums, views, matrices, Arg::value(&launch)];
                // SAFETY: these are the kernel's parameters, and the slices lie in their arrays.
                // The store has these views and matrices, and the kernel reads within a view. It
                // writes only `out`, and reads `sums` only if there are any.
                unsafe { stream.launch(&self.program.kernel, grid, &args) }?;
            }
            Ok(())
        })
    }
}
