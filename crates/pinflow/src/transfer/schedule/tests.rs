//! The schedule alone, with a test in the place of the workers and the device.

use super::*;
use Direction::{Down, Up};

const MIB: usize = 1 << 20;

struct Rig {
    schedule: Schedule,
    ring: Arc<Ring>,
    on_host: VecDeque<Chunk>,
    in_flight: VecDeque<Chunk>,
    settled: Vec<u64>,
    released: Vec<u64>,
}

fn client(pace: Pace, serial: bool) -> Arc<Client> {
    Arc::new(Client::new(&Arc::new(Job::new()), pace, Hints::new().with_serial(serial)))
}

impl Rig {
    fn new() -> Self {
        Self {
            schedule: Schedule::new(Options {
                threads: 16,
                staging: 64 * MIB,
                wire: Default::default(),
            }),
            ring: Ring::new((), 0..32 * MIB, true, Up),
            on_host: VecDeque::new(),
            in_flight: VecDeque::new(),
            settled: Vec::new(),
            released: Vec::new(),
        }
    }

    fn add(&mut self, id: u64, client: &Arc<Client>, direction: Direction, way: Way, bytes: usize) {
        let hints = Hints::new().with_serial(client.serial).with_in_memory(true);
        let range = 0..bytes;
        let segments = [Segment { range: range.clone(), way }].into();
        let shape = Shape {
            direction,
            range,
            size: 1,
            hints,
            converting: false,
            contiguous: bytes,
            around: [0; 2],
        };
        self.schedule.add(id, client.clone(), shape, segments, Some(self.ring.clone()));
    }

    fn admit(&mut self, id: u64) {
        self.schedule.admit(id);
        self.advance();
    }

    /// Takes every action, and enqueues every chunk that is ready.
    fn advance(&mut self) {
        loop {
            match self.schedule.next_action() {
                Some(Action::Settle(id)) => self.settled.push(id),
                Some(Action::Release(id)) => self.released.push(id),
                Some(Action::HostWork { chunk, .. }) => self.on_host.push_back(chunk),
                None => {
                    let next = |direction| self.schedule.next_to_send(direction);
                    let Some(mut chunk) = Direction::BOTH.into_iter().find_map(next) else {
                        return;
                    };
                    chunk.via = match chunk.via {
                        Via::Unmapped => Via::Mapped(0),
                        Via::Mapped(_) => Via::Unmapping,
                        via => via,
                    };
                    self.schedule.sent(&mut chunk);
                    self.in_flight.push_back(chunk);
                }
            }
        }
    }

    fn work(&mut self) -> bool {
        let Some(chunk) = self.on_host.pop_front() else { return false };
        chunk.client.waiting_chunks.fetch_sub(1, Relaxed);
        self.schedule.host_work_done(chunk, Duration::ZERO);
        self.advance();
        true
    }

    fn land(&mut self) -> bool {
        let Some(chunk) = self.in_flight.pop_front() else { return false };
        self.schedule.landed(chunk);
        self.advance();
        true
    }

    fn with_workers(&self) -> Vec<u64> {
        self.on_host.iter().map(|chunk| chunk.transfer).collect()
    }
}

#[test]
fn only_a_blocking_staged_upload_is_released_before_its_copies_land() {
    for (pace, direction, way, early) in [
        (Pace::Blocking, Up, Way::Staged, true),
        (Pace::Blocking, Up, Way::Direct(0), false),
        (Pace::Blocking, Down, Way::Staged, false),
        (Pace::Background, Up, Way::Staged, false),
    ] {
        let mut rig = Rig::new();
        rig.add(1, &client(pace, false), direction, way, 4 * MIB);
        rig.admit(1);
        while rig.work() {}
        assert_eq!((&rig.settled[..], rig.released == [1]), (&[1][..], early));
        while rig.land() || rig.work() {}
        assert_eq!((rig.settled, rig.released), (vec![1], vec![1]));
    }
}

#[test]
fn a_transfer_that_is_not_admitted_holds_up_only_its_own_serial_line() {
    for serial in [false, true] {
        let mut rig = Rig::new();
        let stream = client(Pace::Streaming, serial);
        (1..=2).for_each(|id| rig.add(id, &stream, Up, Way::Staged, MIB));
        rig.add(3, &client(Pace::Streaming, serial), Up, Way::Staged, MIB);
        [2, 3, 1].into_iter().for_each(|id| rig.admit(id));
        assert_eq!(rig.with_workers(), if serial { [3, 1, 2] } else { [2, 3, 1] });
    }
}

#[test]
fn a_serial_upload_does_not_overtake_one_that_is_being_mapped() {
    let mut rig = Rig::new();
    let stream = client(Pace::Streaming, true);
    rig.add(1, &stream, Up, Way::InPlace, MIB);
    rig.add(2, &stream, Up, Way::Staged, MIB);
    (1..=2).for_each(|id| rig.admit(id));
    assert!(rig.on_host.is_empty() && rig.land());
    assert_eq!(rig.with_workers(), [1, 2]);
}

#[test]
fn a_freed_slot_goes_to_the_client_with_the_fewest() {
    let mut rig = Rig::new();
    for id in 1..=2 {
        rig.add(id, &client(Pace::Streaming, false), Up, Way::Staged, 1000 * MIB);
        rig.admit(id);
    }
    (0..20).for_each(|_| assert!(rig.work() && rig.land()));
    let first = rig.with_workers().iter().filter(|&&id| id == 1).count();
    assert!((3..=4).contains(&first) && rig.on_host.len() >= 7, "{:?}", rig.with_workers());
}

#[test]
fn a_cancelled_transfer_is_released_only_once_its_chunks_are_back() {
    let mut rig = Rig::new();
    rig.add(1, &client(Pace::Streaming, false), Down, Way::Staged, 1000 * MIB);
    rig.admit(1);
    rig.schedule.cancel(1);
    while rig.land() {}
    assert!(rig.settled == [1] && rig.released.is_empty() && rig.on_host.len() == 7);
    while rig.work() {}
    assert!(rig.released == [1] && rig.in_flight.is_empty());
}

#[test]
fn small_direct_copies_are_queued_a_few_dozen_at_a_time_but_a_blocking_one_at_once() {
    let mut rig = Rig::new();
    for id in 1..=1001 {
        let pace = if id > 1000 { Pace::Blocking } else { Pace::Background };
        rig.add(id, &client(pace, false), Up, Way::Direct(0), 100);
        rig.admit(id);
    }
    assert_eq!((rig.in_flight.len(), rig.in_flight[64].transfer), (65, 1001));
    while rig.land() {}
    assert_eq!(rig.released.len(), 1001);
}

#[test]
fn a_straggler_keeps_only_its_units_and_the_host_end_while_its_chunk_goes_on() {
    const UNIT: usize = MIB / 2;
    let mut rig = Rig::new();
    rig.add(1, &client(Pace::Streaming, false), Up, Way::Staged, 4 * MIB);
    rig.admit(1);
    let mut late = rig.on_host.pop_front().unwrap();
    assert!(late.may_overtake);
    rig.schedule.overtake(&mut late, &[UNIT + 5..UNIT + 6, 4 * UNIT - 1..4 * UNIT + 1]);
    rig.advance();
    assert_eq!(late.slot.as_ref().unwrap().bytes(), 3 * UNIT);
    assert!(rig.settled.is_empty() && rig.on_host.iter().all(|again| !again.may_overtake));
    while rig.work() {}

    // Each element is sent once, from a unit that the straggler does not have.
    let units = |chunk: &Chunk| {
        let Via::Staged(address) = chunk.via else { panic!("{:?}", chunk.via) };
        (chunk.range.start / UNIT..chunk.range.end / UNIT, address / UNIT)
    };
    let sent = Vec::from_iter(rig.in_flight.iter().map(units));
    assert_eq!(sent, [(5..8, 5), (2..3, 2), (0..1, 0), (1..2, 8), (3..5, 9)]);
    while rig.land() {}
    assert!(rig.settled == [1] && rig.released.is_empty());
    rig.on_host.push_back(late);
    assert!(rig.work() && rig.released == [1] && rig.in_flight.is_empty());
}

#[test]
fn stragglers_in_every_slot_do_not_stop_a_long_upload() {
    let mut rig = Rig::new();
    rig.add(1, &client(Pace::Streaming, false), Up, Way::Staged, 100 * MIB);
    rig.admit(1);
    let mut late = std::mem::take(&mut rig.on_host);
    for chunk in &mut late {
        let last = chunk.range.end - 1..chunk.range.end;
        rig.schedule.overtake(chunk, &[last]);
    }
    rig.advance();
    while rig.work() || rig.land() {}
    assert!(late.len() == 7 && rig.settled == [1] && rig.released.is_empty());
}

#[test]
fn a_job_that_may_download_into_its_own_source_waits_for_its_stragglers() {
    let mut rig = Rig::new();
    let mut pipeline = Client::streaming(&Arc::new(Job::new()), Hints::new());
    pipeline.two_way = true;
    rig.add(1, &Arc::new(pipeline), Up, Way::Staged, 4 * MIB);
    rig.admit(1);
    assert!(!rig.on_host[0].may_overtake);
}
