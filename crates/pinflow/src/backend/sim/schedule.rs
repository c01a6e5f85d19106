//! When queued work runs: inside the driver calls of whichever thread asks for it.
//!
//! Work runs once the host asks for something that needs it, in a seeded order among the queues.
//! Three seeds in four also run other work early. The lock is released only around a kernel, which
//! is the user's code.

use std::sync::MutexGuard;
use std::thread;
use std::time::Duration;

use super::gpu::Gpu;
use super::op::Action;
use super::queues::{Point, Queue};
use super::world::{Held, World};
use crate::Result;
use crate::backend::{Command, host};

type Locked<'a> = MutexGuard<'a, World>;

impl World {
    fn is_ready(&self, lane: &Queue) -> bool {
        let next = lane.ops.get((lane.ran - lane.seen) as usize).and_then(|op| op.action.as_ref());
        let holds = |kind| self.stalls.values().any(|&held| held == kind);
        next.is_some_and(|action| match action {
            Action::Wait { queue, count } => self.has_run(*queue, *count),
            Action::Gate(stall) => !self.stalls.contains_key(stall),
            Action::Move(Command::Upload { .. }) => !holds(Held::Uploads),
            Action::Move(Command::Download { .. }) => !holds(Held::Downloads),
            _ => true,
        })
    }

    fn has_run(&self, queue: usize, count: u64) -> bool {
        self.queues.get(&queue).is_none_or(|lane| lane.ran >= count)
    }

    /// One of the `wanted` queues whose next operation may run.
    fn pick(&mut self, wanted: impl Fn(usize, &Queue) -> bool) -> Option<usize> {
        self.check().ok()?;
        let ready =
            self.queues.iter().filter(|&(&id, lane)| wanted(id, lane) && self.is_ready(lane));
        let ready: Vec<usize> = ready.map(|(&id, _)| id).collect();
        (!ready.is_empty()).then(|| ready[self.random(ready.len())])
    }
}

impl Gpu {
    /// Runs what `point` needs, as far as stalls allow. If that is all of it, the host has seen it.
    pub fn run_until<'a>(&'a self, mut world: Locked<'a>, point: &Point) -> Result<bool> {
        if !world.clock.allows(point.time) {
            return Ok(false);
        }
        let needed = |id, lane: &Queue| point.counts.get(&id).is_some_and(|&n| lane.ran < n);
        while let Some(queue) = world.pick(needed) {
            world = self.run_next(world, queue);
        }
        world.check()?;
        let reached = point.counts.iter().all(|(&queue, &count)| world.has_run(queue, count));
        if reached {
            world.mark_seen(point)?;
        }
        Ok(reached)
    }

    pub fn wait<'a>(&'a self, mut world: Locked<'a>, point: &Point) -> Result<()> {
        while !self.run_until(world, point)? {
            thread::sleep(Duration::from_micros(100));
            world = self.world();
        }
        Ok(())
    }

    /// Runs some work that nobody has asked for yet, if the seed says so.
    pub fn run_early<'a>(&'a self, mut world: Locked<'a>) {
        let eagerness = world.config.seed as usize % 4;
        while world.random(4) < eagerness
            && let Some(queue) = world.pick(|_, _| true)
        {
            world = self.run_next(world, queue);
        }
    }

    fn run_next<'a>(&'a self, mut world: Locked<'a>, queue: usize) -> Locked<'a> {
        // With its action taken, the queue is not ready, so no other thread runs past this operation.
        let action = world
            .queues
            .get_mut(&queue)
            .and_then(|lane| lane.ops.get_mut((lane.ran - lane.seen) as usize)?.action.take());
        // Below, `submit` has checked that the memory is there and that every conflicting access is
        // ordered. Freeing it since then would have lost the device.
        match action {
            // SAFETY: see above.
            Some(Action::Move(command)) => unsafe { host::run(command) },
            // SAFETY: see above.
            Some(Action::Unmap(window)) => unsafe { window.close() },
            Some(Action::Launch(kernel, args)) => {
                drop(world);
                // SAFETY: see above. Memory that is freed meanwhile stays allocated.
                let outcome = unsafe { kernel.run(&args) };
                world = self.world();
                if let Err(error) = outcome {
                    world.lose(error);
                }
                world.queues.entry(queue).and_modify(|lane| lane.ran += 1);
                // The closure may own things whose destructors call the driver.
                drop(world);
                drop(kernel);
                return self.world();
            }
            Some(Action::Wait { .. } | Action::Gate(_) | Action::Map(_)) | None => {}
        }
        world.queues.entry(queue).and_modify(|lane| lane.ran += 1);
        world
    }
}
