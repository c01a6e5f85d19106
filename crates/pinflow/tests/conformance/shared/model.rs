//! Random uses of a shared array, beside a plain vector that knows where each element is current.

use std::ops::Range;

use pinflow::{Api, Buffer, Device, ErrorKind, Placement, Queue, Region, Result, Shared};
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};

/// The most elements that an array reaches: several pages, so that it has to move as it grows.
const MOST: usize = 5000;

/// Every placement of the device, but managed memory only in simulation.
pub fn placements(gpu: &Device) -> Vec<Placement> {
    let mut placements = gpu.placements();
    placements.retain(|&placement| placement != Placement::Managed || gpu.info().api == Api::Sim);
    placements
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    HostRead,
    HostWrite,
    HostOverwrite,
    DeviceRead,
    DeviceWrite,
    DeviceOverwrite,
    FailedDeviceOverwrite,
    UnsubmittedOverwrite,
    PrefetchToHost,
    PrefetchToDevice,
    Discard,
    Resize,
    Push,
}

/// An action, two positions in sixteenths of the length, and the queue to use.
type Step = (Action, usize, usize, usize);

fn step() -> impl Strategy<Value = Step> {
    use Action::*;
    let usual = [HostRead, HostWrite, HostOverwrite, DeviceRead, DeviceWrite, DeviceOverwrite];
    let rare = [FailedDeviceOverwrite, UnsubmittedOverwrite, Discard];
    let others = [PrefetchToHost, PrefetchToDevice, Resize, Push];
    let actions = [&usual[..], &usual, &rare, &others].concat();
    (prop::sample::select(actions), 0..=20usize, 0..=20usize, 0..2usize)
}

const HOST: usize = 0;
const DEVICE: usize = 1;

#[derive(Clone, Copy)]
struct Element {
    value: u32,
    current: [bool; 2],
}

struct Rig {
    gpu: Device,
    queues: [Queue; 2],
    /// Element `i` is `i + 1`.
    ramp: Buffer<u32>,
}

struct Model<'a> {
    rig: &'a Rig,
    shared: Shared<u32>,
    elements: Vec<Element>,
    /// The bytes that have had to reach each side.
    needed: [usize; 2],
}

/// Checks the contents after each step of `cases` random sequences, and the bytes that moved.
pub fn check(gpu: &Device, placement: Placement, cases: u32) {
    let ramp = gpu.upload(&(1..=2 * MOST as u32).collect::<Vec<_>>()).unwrap();
    let rig = Rig { gpu: gpu.clone(), queues: [(); 2].map(|()| gpu.queue().unwrap()), ramp };
    let config =
        Config { cases, failure_persistence: None, max_shrink_time: 5000, ..Config::default() };
    let sequences = (0..MOST / 4, prop::collection::vec(step(), 1..40));
    let outcome = TestRunner::new(config).run(&sequences, |(len, steps)| {
        let shared = gpu.shared_builder().placement(placement).zeros(len).unwrap();
        let elements = vec![Element { value: 0, current: [true; 2] }; len];
        let mut model = Model { rig: &rig, shared, elements, needed: [0; 2] };
        for (stamp, step) in steps.into_iter().enumerate() {
            model.check_step(step, 1 + stamp * 97);
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{placement} on {}: {failure}", gpu.info()));
}

impl Model<'_> {
    fn check_step(&mut self, step: Step, stamp: usize) {
        let (action, a, b, queue) = step;
        let at =
            |sixteenths: usize| self.elements.len() * sixteenths.saturating_sub(2).min(16) / 16;
        let range = at(a.min(b))..at(a.max(b));
        let reads = [Action::HostRead, Action::HostWrite, Action::DeviceRead, Action::DeviceWrite];
        let undefined = self.elements[range.clone()].iter().any(|e| e.current == [false; 2]);
        let (before, needed) = (self.rig.gpu.traffic(), self.needed);

        let outcome = self.apply(action, range, &self.rig.queues[queue], stamp, a * MOST / 21);

        let expected = (undefined && reads.contains(&action)).then_some(ErrorKind::Poisoned);
        assert_eq!(outcome.as_ref().err().map(|error| error.kind()), expected, "{outcome:?}");
        let (after, mirrored) =
            (self.rig.gpu.traffic(), self.shared.placement() == Placement::Mirrored);
        let moved = [
            after.bytes_downloaded - before.bytes_downloaded - outcome.unwrap_or(0),
            after.bytes_uploaded - before.bytes_uploaded,
        ];
        let needed =
            [HOST, DEVICE].map(|side| usize::from(mirrored) * (self.needed[side] - needed[side]));
        assert_eq!(moved, needed, "bytes to the host and to the device in {step:?}");
        assert_eq!(self.shared.len(), self.elements.len());
    }

    /// Gives the bytes that the check itself has downloaded.
    fn apply(
        &mut self,
        action: Action,
        range: Range<usize>,
        queue: &Queue,
        stamp: usize,
        new_len: usize,
    ) -> Result<usize> {
        let (ramp, shared) = (&self.rig.ramp, &mut self.shared);
        let values: Vec<_> = self.elements[range.clone()].iter().map(|e| e.value).collect();
        let half = range.start..range.start + range.len() / 2;
        let stamped = |part: &Range<usize>| Region::new(part.len()).from(stamp).to(part.start);
        let stamp_on =
            |part: &mut [u32]| part.iter_mut().zip(stamp as u32 + 1..).for_each(|(v, n)| *v = n);
        match action {
            Action::HostRead => {
                assert!(shared.host_range(range.clone())? == values);
                self.fetch(HOST, &range);
            }
            Action::HostWrite => {
                let part = shared.host_mut_range(range.clone())?;
                assert!(part == values);
                stamp_on(&mut part[..half.len()]);
                self.fetch(HOST, &range);
                self.write(HOST, &range, &half, stamp);
            }
            Action::HostOverwrite => {
                stamp_on(shared.host_overwrite_range(range.clone())?);
                self.write(HOST, &range, &range, stamp);
            }
            Action::DeviceRead => {
                let mut seen = self.rig.gpu.buffer::<u32>(range.len())?;
                queue.submit(
                    (shared.read_range(range.clone()), seen.overwrite()),
                    |stream, (x, y)| stream.copy(x, y, Region::new(range.len()).from(range.start)),
                )?;
                assert!(seen.to_vec()? == values);
                self.fetch(DEVICE, &range);
                return Ok(size_of_val(&values[..]));
            }
            Action::DeviceWrite => {
                let uses = (ramp.read(), shared.write_range(range.clone()));
                queue.submit(uses, |stream, (x, y)| stream.copy(x, y, stamped(&half)))?;
                self.fetch(DEVICE, &range);
                self.write(DEVICE, &range, &half, stamp);
            }
            Action::DeviceOverwrite => {
                let uses = (ramp.read(), shared.overwrite_range(range.clone()));
                queue.submit(uses, |stream, (x, y)| stream.copy(x, y, stamped(&range)))?;
                self.write(DEVICE, &range, &range, stamp);
            }
            Action::FailedDeviceOverwrite => {
                let failed = queue.submit(shared.overwrite_range(range.clone()), |stream, x| {
                    stream.zero(x).and(Err::<(), _>(pinflow::Error::callback("gave up")))
                });
                assert_eq!(failed.unwrap_err().kind(), ErrorKind::Callback);
                self.elements[range].iter_mut().for_each(|e| e.current = [false; 2]);
            }
            Action::UnsubmittedOverwrite => drop(shared.overwrite_range(range)),
            Action::PrefetchToHost => {
                shared.prefetch_to_host(range.clone())?;
                self.fetch(HOST, &range);
            }
            Action::PrefetchToDevice => {
                shared.prefetch_to_device(range.clone())?;
                self.fetch(DEVICE, &range);
            }
            Action::Discard => {
                shared.discard(range.clone())?;
                self.elements[range].iter_mut().for_each(|e| e.current = [false; 2]);
            }
            Action::Resize => {
                shared.resize(new_len, stamp as u32)?;
                self.elements
                    .resize(new_len, Element { value: stamp as u32, current: [true, false] });
            }
            Action::Push => {
                shared.push(stamp as u32)?;
                self.elements.push(Element { value: stamp as u32, current: [true, false] });
            }
        }
        Ok(0)
    }

    fn fetch(&mut self, side: usize, range: &Range<usize>) {
        for element in &mut self.elements[range.clone()] {
            if element.current[1 - side] && !std::mem::replace(&mut element.current[side], true) {
                self.needed[side] += size_of::<u32>();
            }
        }
    }

    /// `side` had `range` for writing, and put a ramp into `changed`.
    fn write(&mut self, side: usize, range: &Range<usize>, changed: &Range<usize>, stamp: usize) {
        let current = [side == HOST, side == DEVICE];
        self.elements[range.clone()].iter_mut().for_each(|element| element.current = current);
        let changed = self.elements[changed.clone()].iter_mut();
        changed.zip(stamp as u32 + 1..).for_each(|(element, value)| element.value = value);
    }
}
