//! Copies by the driver's own calls, as a program without pinflow would make them.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::{null, null_mut};

use libloading::Library;
use pinflow::{Api, Array, Device, Error, ErrorKind, Queue, Result};

type Handle = *mut c_void;
type Finish = unsafe extern "system" fn(Handle) -> i32;
type CudaCopy = unsafe extern "system" fn(Handle, Handle, usize, Handle) -> i32;
type OpenClCopy = unsafe extern "system" fn(
    Handle,
    Handle,
    u32,
    usize,
    usize,
    Handle,
    u32,
    *const Handle,
    *mut Handle,
) -> i32;

/// The upload and the download, in that order.
enum Calls {
    Cuda([CudaCopy; 2], Finish),
    OpenCl([OpenClCopy; 2], Finish, Finish),
    Host,
}

pub struct Native {
    calls: Calls,
    /// One for each direction.
    queues: [(Queue, Handle); 2],
}

/// An array that only the driver's calls touch while this lives.
pub struct Bound<'a> {
    native: &'a Native,
    memory: Handle,
    len: usize,
    array: PhantomData<&'a mut Array>,
}

const UP: usize = 0;
const DOWN: usize = 1;

impl Native {
    /// On CUDA, it makes the device's context current on this thread, as the runtime API would.
    pub fn new(gpu: &Device) -> Result<Self> {
        // SAFETY: the libraries are the drivers that are loaded already, and the types are theirs.
        let calls = unsafe {
            match gpu.info().api {
                Api::Cuda => {
                    let cuda = load(&["libcuda.so.1", "nvcuda.dll"])?;
                    status(symbol::<Finish>(cuda, "cuCtxSetCurrent")?(gpu.native_context()))?;
                    let copies = ["cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2"];
                    let [up, down] = copies.map(|name| symbol(cuda, name));
                    Calls::Cuda([up?, down?], symbol(cuda, "cuStreamSynchronize")?)
                }
                Api::OpenCl => {
                    let cl = load(&["libOpenCL.so.1", "libOpenCL.so", "OpenCL.dll"])?;
                    let [up, down] =
                        ["clEnqueueWriteBuffer", "clEnqueueReadBuffer"].map(|n| symbol(cl, n));
                    Calls::OpenCl([up?, down?], symbol(cl, "clFlush")?, symbol(cl, "clFinish")?)
                }
                _ => Calls::Host,
            }
        };
        let queue = || {
            let queue = gpu.queue()?;
            queue.submit((), |stream, ()| Ok(stream.native())).map(|handle| (queue, handle))
        };
        Ok(Self { calls, queues: [queue()?, queue()?] })
    }

    /// Waits for an array of `f32`, and lends it to the driver's calls, which pinflow does not track.
    pub fn bind<'a>(&'a self, array: &'a mut Array) -> Result<Bound<'a>> {
        let memory = self.queues[UP].0.submit(array.write(), |_, array| Ok(array.native()))?;
        array.wait()?;
        Ok(Bound { native: self, memory, len: array.layout().bytes() / 4, array: PhantomData })
    }

    fn finish(&self, direction: usize) -> Result<()> {
        match self.calls {
            Calls::Cuda(_, finish) | Calls::OpenCl(_, _, finish) => {
                // SAFETY: the queue is live.
                status(unsafe { finish(self.queues[direction].1) })
            }
            Calls::Host => Ok(()),
        }
    }
}

impl Bound<'_> {
    /// Copies `values` to the elements from `first`, and waits for them to arrive.
    pub fn upload(&self, first: usize, values: &[f32]) -> Result<()> {
        // SAFETY: the copy only reads `values`, and is finished before the borrow ends.
        let started = unsafe { self.start(UP, first, values.as_ptr().cast_mut(), values.len()) };
        started.and(self.native.finish(UP))
    }

    pub fn download(&self, values: &mut [f32]) -> Result<()> {
        // SAFETY: the copy is finished before the borrow ends.
        let started = unsafe { self.start(DOWN, 0, values.as_mut_ptr(), values.len()) };
        started.and(self.native.finish(DOWN))
    }

    pub fn upload_while_downloading(
        &self,
        from: &[f32],
        other: &Self,
        to: &mut [f32],
    ) -> Result<()> {
        // SAFETY: the copy is finished before the borrow ends.
        let started = unsafe { other.start(DOWN, 0, to.as_mut_ptr(), to.len()) };
        started.and(self.upload(0, from)).and(self.native.finish(DOWN))
    }

    /// Uploads through the two halves of `staging` in turn, filling one while the other crosses.
    pub fn upload_staged(&self, values: &[f32], staging: &mut [f32]) -> Result<()> {
        let half = staging.len() / 2;
        let (mut idle, mut busy) = staging.split_at_mut(half);
        let sent = values.chunks(half).zip((0..).step_by(half)).try_for_each(|(chunk, first)| {
            idle[..chunk.len()].copy_from_slice(chunk);
            self.native.finish(UP)?;
            std::mem::swap(&mut idle, &mut busy);
            // SAFETY: the half is not touched again before a `finish`.
            unsafe { self.start(UP, first, busy.as_mut_ptr(), chunk.len()) }
        });
        sent.and(self.native.finish(UP))
    }

    /// # Safety
    /// `host` is `len` elements, free for this copy until the direction's queue is finished.
    unsafe fn start(
        &self,
        direction: usize,
        first: usize,
        host: *mut f32,
        len: usize,
    ) -> Result<()> {
        assert!(first + len <= self.len);
        let queue = self.native.queues[direction].1;
        let offset = 4 * first;
        let bytes = 4 * len;
        let device = self.memory.wrapping_byte_add(offset);
        let host = host.cast::<c_void>();
        let (to, from) = if direction == UP { (device, host) } else { (host, device) };
        // SAFETY: the range is inside the bound array, and the caller vouches for the host's side.
        unsafe {
            match self.native.calls {
                Calls::Cuda(copy, _) => status(copy[direction](to, from, bytes, queue)),
                Calls::OpenCl(copy, flush, _) => {
                    status(copy[direction](
                        queue,
                        self.memory,
                        0,
                        offset,
                        bytes,
                        host,
                        0,
                        null(),
                        null_mut(),
                    ))?;
                    status(flush(queue))
                }
                Calls::Host => {
                    to.copy_from_nonoverlapping(from, bytes);
                    Ok(())
                }
            }
        }
    }
}

fn status(code: i32) -> Result<()> {
    let failure = || Error::new(ErrorKind::Driver, format!("a baseline's driver call gave {code}"));
    (code == 0).then_some(()).ok_or_else(failure)
}

/// The first library that loads. It stays loaded.
unsafe fn load(names: &[&str]) -> Result<&'static Library> {
    // SAFETY: the caller names only drivers.
    let library = names.iter().find_map(|name| unsafe { Library::new(name) }.ok());
    let missing = || Error::new(ErrorKind::Unavailable, format!("cannot load {}", names[0]));
    Ok(Box::leak(Box::new(library.ok_or_else(missing)?)))
}

unsafe fn symbol<F: Copy>(library: &'static Library, name: &str) -> Result<F> {
    // SAFETY: the caller gives the function's type.
    let found = unsafe { library.get::<F>(name.as_bytes()) };
    found.map(|function| *function).map_err(|e| Error::new(ErrorKind::Unavailable, e.to_string()))
}
