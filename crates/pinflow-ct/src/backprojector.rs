//! A job from end to end: a pipeline for the views, and one for the finished slices.

use std::time::{Duration, Instant};

use pinflow::{DType, Destination, Device, Error, Gather, Layout, Report, Result, Source};

use crate::coverage::refuse_astra_vectors;
use crate::geometry::{Centred, MAX_SIDE, centre};
use crate::kernel::Program;
use crate::pass::Pass;
use crate::plan::{Constraints, Plan};
use crate::{Matrix, Volume};

const MAX_VIEWS: usize = 1 << 24;
/// A narrower view is mostly border, where the coarse weights of textures cost the most accuracy.
const NARROWEST_TEXTURE: usize = 8;

/// Backprojects scans into one [`Volume`] on one device. Cheap to clone.
///
/// Each voxel becomes the sum over all views of `bilinear(view, u, v) / w²`, as [`Matrix`] defines
/// them. A pixel outside its view counts as zero.
#[derive(Clone, Debug)]
pub struct Backprojector {
    pub(crate) device: Device,
    pub(crate) volume: Volume,
    exact: bool,
}

impl Backprojector {
    /// A backprojector that interpolates with the GPU's texture hardware, where there is any.
    pub fn new(device: &Device, volume: Volume) -> Self {
        Self { device: device.clone(), volume, exact: false }
    }

    /// Interpolates in float32 instead of with the 8-bit weights of textures.
    #[must_use]
    pub fn exact(self, exact: bool) -> Self {
        Self { exact, ..self }
    }

    /// Compiles the kernel for a scan of `[views, rows, columns]`, and tells how the job would go.
    ///
    /// A job does this itself. Calling it first keeps the compiler out of that job's time.
    pub fn prepare(&self, shape: [usize; 3]) -> Result<Outline> {
        let (program, plan) = self.plan(shape)?;
        Ok(Outline {
            textures: program.textures,
            passes: self.volume.size()[2].div_ceil(plan.slab),
        })
    }

    /// Backprojects `views`, of shape `[views, rows, columns]` and any real type, into `out`.
    ///
    /// `out` is a slice, a `ViewMut` or a `Sink`, flat or shaped as [`Volume::layout`]. The views
    /// are read once for each of the [passes](Outline::passes).
    pub fn run<'a>(
        &self,
        views: impl Source,
        matrices: &[Matrix],
        out: impl Into<Destination<'a>>,
    ) -> Result<Report> {
        let started = Instant::now();
        let out = out.into();
        self.records_in_slice(&out)?;
        let (shape, matrices) = self.check(&views.layout(), matrices)?;
        let mut pass = self.begin(shape)?;
        let report = self.upload_views(&mut pass, &views, &matrices)?;
        self.download_volume(pass, out, (started, report), |pass| {
            self.upload_views(pass, &views, &matrices)
        })
    }

    /// The time that the kernels of [`run`](Self::run) take on their own, with nothing else going
    /// on. No job can be faster. This call takes longer than the job.
    pub fn kernel_time(&self, views: impl Source, matrices: &[Matrix]) -> Result<Duration> {
        let (shape, matrices) = self.check(&views.layout(), matrices)?;
        let mut pass = self.begin(shape)?;
        let mut total = Duration::ZERO;
        let Plan { chunk, piece, slab, .. } = pass.plan;
        let depth = self.volume.size()[2];
        let mut timed = |pass: &mut Pass, work: &mut dyn FnMut(&mut Pass) -> Result<()>| {
            pass.queue.wait()?;
            let started = Instant::now();
            work(pass)?;
            pass.queue.wait().map(|()| total += started.elapsed())
        };
        let mut out = self.device.buffer::<f32>(piece * self.volume.slice_len())?;
        for first in (0..depth).step_by(slab) {
            let end = depth.min(first + slab);
            pass.restart(first..end);
            for (first, matrices) in (0..).step_by(chunk).zip(matrices.chunks(chunk)) {
                let part = Gather::new(&views, Vec::from_iter(first..first + matrices.len()))?;
                pass.store_views(&self.device.load_as(part, DType::F32)?, matrices)?;
                timed(&mut pass, &mut Pass::launch_if_ready)?;
            }
            let mut pieces = (first..end).step_by(piece).map(|z| z..end.min(z + piece));
            timed(&mut pass, &mut |pass| pieces.try_for_each(|z| pass.finish(z, &mut out)))?;
        }
        Ok(total)
    }

    fn check(&self, views: &Layout, matrices: &[Matrix]) -> Result<([usize; 3], Vec<Centred>)> {
        let &[count, height, width] = views.shape() else {
            let message = format!("the views are {views}, but must be views x rows x columns");
            return Err(Error::invalid(message));
        };
        if count != matrices.len() {
            return Err(Error::invalid(format!(
                "there are {count} views of {width} x {height}, but {} matrices: each view needs one",
                matrices.len()
            )));
        }
        refuse_astra_vectors(matrices)?;
        let centred = |(view, matrix)| centre(matrix, view, &self.volume, [height, width]);
        Ok((
            [count, height, width],
            matrices.iter().enumerate().map(centred).collect::<Result<_>>()?,
        ))
    }

    fn plan(&self, shape @ [views, height, width]: [usize; 3]) -> Result<(Program, Plan)> {
        if shape.contains(&0) || views > MAX_VIEWS || height.max(width) > MAX_SIDE {
            return Err(Error::invalid(format!(
                "a scan has 1 to {MAX_VIEWS} views of 1 to {MAX_SIDE} rows and columns, not \
                 {views} of {width} x {height}"
            )));
        }
        // Devices allow a power of two of images in a stack.
        let mut stacks = (4..=12).rev().map(|bits| 1 << bits);
        let wanted = !self.exact && height.min(width) >= NARROWEST_TEXTURE;
        let stack = stacks.find(|&n| wanted && self.device.has_images([n, height, width]));
        let constraints = || {
            let usage = self.device.usage();
            let max_allocation = self.device.info().max_allocation;
            let room = usage.limit.saturating_sub(usage.used);
            let max_store = stack.unwrap_or(views);
            Constraints { volume: self.volume, shape, max_store, room, max_allocation }
        };
        let plan = match constraints().ideal() {
            Some(plan) => plan,
            None => {
                // Part of what is in use may only be kept for reuse.
                self.device.trim();
                constraints().plan()?
            }
        };
        Ok((Program::new(&self.device, stack.is_some())?, plan))
    }

    pub(crate) fn begin(&self, shape: [usize; 3]) -> Result<Pass> {
        let (program, plan) = self.plan(shape)?;
        Pass::new(&self.device, &program, self.volume, [shape[1], shape[2]], plan)
    }

    pub(crate) fn upload_views(
        &self,
        pass: &mut Pass,
        views: &dyn Source,
        matrices: &[Centred],
    ) -> Result<Report> {
        let pipeline = self.device.pipeline().queue(&pass.queue).chunk(pass.plan.chunk);
        pipeline
            .input_as(views, DType::F32)
            .run(|step| pass.take(&step.inputs[0], &matrices[step.records]))
    }

    /// Finishes the volume piece by piece into `out`. `pass` has had its views, and `again` gives
    /// them to it for each further slab.
    pub(crate) fn download_volume(
        &self,
        mut pass: Pass,
        out: Destination<'_>,
        (started, first): (Instant, Report),
        mut again: impl FnMut(&mut Pass) -> Result<Report>,
    ) -> Result<Report> {
        let records = self.records_in_slice(&out)?;
        let depth = self.volume.size()[2];
        let views = first.records;
        let before = first.elapsed;
        let mut uploads = first;
        let pipeline = self.device.pipeline().queue(&pass.queue).chunk(pass.plan.piece * records);
        let mut download = pipeline.output_as(out, DType::F32).run(|step| {
            let slices = step.records.start / records..step.records.end / records;
            if slices.start == pass.slices.end {
                pass.restart(slices.start..depth.min(slices.start + pass.plan.slab));
                uploads = uploads.clone() + again(&mut pass)?;
            }
            pass.finish(slices, &mut step.outputs[0])
        })?;
        download.elapsed = download.elapsed.saturating_sub(uploads.elapsed - before);
        let mut report = uploads + download;
        report.records = views;
        report.elapsed = started.elapsed();
        Ok(report)
    }

    /// A pipeline cuts `out` along its first axis, so that axis must divide into slices.
    pub(crate) fn records_in_slice(&self, out: &Destination<'_>) -> Result<usize> {
        let given = out.layout();
        let wanted = self.volume.layout();
        DType::F32.check_conversion(given.dtype())?;
        if given.shape() != wanted.shape() && given.shape() != [wanted.len()] {
            return Err(Error::invalid(format!("the output is {given}, but the volume {wanted}")));
        }
        Ok(given.records() / wanted.records())
    }
}

/// How a job goes, given the device and its memory budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outline {
    /// Whether it interpolates with textures. If not, it does so in float32.
    pub textures: bool,
    /// How often it reads the views: once, unless neither they nor the volume fit the device.
    pub passes: usize,
}
