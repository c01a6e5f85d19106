//! Writes a timeline in the Trace Event Format, which Perfetto and `chrome://tracing` open.
//!
//! Those viewers drop a span that partly overlaps another on its track, so none does.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use super::{Activity, Span, Timeline, Track};

/// Viewers group tracks by process.
const DEVICE: u32 = 1;
const HOST: u32 = 2;

impl Timeline {
    pub(crate) fn write(mut self, device: &str, to: impl Write) -> io::Result<()> {
        let (mut to, left_out) = (io::BufWriter::new(to), self.left_out);
        self.spans.sort_by_key(|span| (span.track, span.start, Reverse(span.end)));
        self.spans.chunk_by_mut(|a, b| a.track == b.track).for_each(keep_apart);
        let (rows, names) = self.rows();

        let process = |pid, name: &str| metadata("process_name", pid, 0, name);
        write!(to, r#"{{"displayTimeUnit":"ms","otherData":{{"spans_left_out":{left_out}}},"#)?;
        write!(to, "\n\"traceEvents\":[\n{}", process(DEVICE, device))?;
        write!(to, ",\n{}", process(HOST, "host threads: read, fill, step and drain"))?;
        for (row, (pid, name)) in names.iter().enumerate() {
            write!(to, ",\n{}", metadata("thread_name", *pid, thread_id(row), name))?;
        }
        let since_start = |time: Instant| time.saturating_duration_since(self.started);
        for span in &self.spans {
            let (row, start, end) =
                (rows[&span.track], since_start(span.start), since_start(span.end));
            let (name, pid, tid) = (span.activity.name(), names[row].0, thread_id(row));
            let (ts, dur) = (Micros(start), Micros(end - start));
            write!(to, ",\n{{\"name\":\"{name}\",\"ph\":\"X\",\"pid\":{pid},\"tid\":{tid},")?;
            match span.bytes {
                0 => write!(to, r#""ts":{ts},"dur":{dur}}}"#),
                bytes => write!(to, r#""ts":{ts},"dur":{dur},"args":{{"bytes":{bytes}}}}}"#),
            }?;
        }
        if left_out > 0 {
            let last = self.spans.iter().map(|span| since_start(span.end)).max();
            let (name, ts) =
                (format!("{left_out} spans left out"), Micros(last.unwrap_or_default()));
            write!(
                to,
                ",\n{{\"name\":\"{name}\",\"ph\":\"i\",\"s\":\"p\",\"pid\":{DEVICE},\"ts\":{ts}}}"
            )?;
        }
        writeln!(to, "\n]}}")?;
        to.flush()
    }

    /// The row of each track, and the process and name of each row. Queues that are used one after
    /// the other share a row, so that many short jobs do not make as many rows.
    fn rows(&self) -> (HashMap<Track, usize>, Vec<(u32, String)>) {
        let (mut rows, mut names) = (HashMap::new(), Vec::new());
        let mut busy_until = Vec::<(Activity, Instant)>::new();
        let (mut threads, mut queues) = (Vec::new(), Vec::new());
        for spans in self.spans.chunk_by(|a, b| a.track == b.track) {
            match spans[0].track {
                Track::Thread(id) => {
                    threads.push((self.thread_names.get(&id).cloned().flatten(), id))
                }
                Track::Queue(activity, _) => {
                    queues.push((
                        activity,
                        spans[0].start,
                        spans[spans.len() - 1].end,
                        spans[0].track,
                    ));
                }
            }
        }
        queues.sort();
        for (activity, start, end, track) in queues {
            let free = busy_until.iter().position(|row| row.0 == activity && row.1 <= start);
            let row = free.unwrap_or_else(|| {
                let name = match busy_until.iter().filter(|row| row.0 == activity).count() {
                    0 => activity.name().into(),
                    others => format!("{}, another queue ({})", activity.name(), others + 1),
                };
                names.push((DEVICE, name));
                busy_until.push((activity, end));
                names.len() - 1
            });
            busy_until[row].1 = end;
            rows.insert(track, row);
        }
        // Shorter names first, so that worker 2 comes before worker 10.
        threads.sort_by_key(|(name, id)| (name.as_ref().map(String::len), name.clone(), *id));
        for (name, id) in threads {
            rows.insert(Track::Thread(id), names.len());
            names.push((HOST, name.unwrap_or_else(|| "thread".into())));
        }
        (rows, names)
    }
}

/// A queue does one thing at a time, but the clock's corrections move its spans by microseconds.
/// A thread's spans nest, as its calls do.
fn keep_apart(track: &mut [Span]) {
    let mut free = track[0].start;
    for span in track.iter_mut().filter(|span| matches!(span.track, Track::Queue(..))) {
        span.start = span.start.max(free);
        span.end = span.end.max(span.start);
        free = span.end;
    }
}

/// Viewers take a thread with its process's number for the main one, and sort by number.
fn thread_id(row: usize) -> usize {
    row + 10
}

fn metadata(key: &str, pid: u32, tid: usize, name: &str) -> String {
    let name = Quoted(name);
    format!(r#"{{"name":"{key}","ph":"M","pid":{pid},"tid":{tid},"args":{{"name":{name}}}}}"#)
}

impl Activity {
    fn name(self) -> &'static str {
        match self {
            Self::Produce => "produce",
            Self::Read => "read",
            Self::Fill => "fill",
            Self::Step => "step",
            Self::Drain => "drain",
            Self::Upload => "upload",
            Self::Kernel => "kernel",
            Self::Download => "download",
        }
    }
}

struct Micros(Duration);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0.as_micros(), self.0.subsec_nanos() % 1000)
    }
}

/// Any text as a JSON string.
struct Quoted<'a>(&'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|c| match c {
            '"' | '\\' => write!(f, "\\{c}"),
            ..' ' => write!(f, "\\u{:04x}", u32::from(c)),
            _ => f.write_char(c),
        })?;
        f.write_char('"')
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn written(limit: usize, device: &str, kernels: &[(u64, u64, u64)]) -> Value {
        let (mut timeline, mut text) = (Timeline::new(limit), Vec::new());
        for &(queue, start, end) in kernels {
            let [start, end] = [start, end].map(|t| timeline.started + Duration::from_micros(t));
            let activity = Activity::Kernel;
            timeline.add(Span {
                track: Track::Queue(activity, queue),
                activity,
                start,
                end,
                bytes: 0,
            });
        }
        timeline.write(device, &mut text).unwrap();
        serde_json::from_slice(&text).unwrap()
    }

    fn spans(trace: &Value) -> Vec<[f64; 3]> {
        let events = trace["traceEvents"].as_array().unwrap().iter();
        let numbers = |event: &Value| ["tid", "ts", "dur"].map(|key| event[key].as_f64().unwrap());
        events.filter(|event| event["ph"] == "X").map(numbers).collect()
    }

    #[test]
    fn a_full_trace_keeps_its_first_spans_and_says_how_many_it_left_out() {
        let trace = written(1, "", &[(1, 0, 5), (1, 5, 9), (1, 9, 12)]);
        assert_eq!(spans(&trace), [[10.0, 0.0, 5.0]]);
        assert_eq!(trace["otherData"]["spans_left_out"], 2);
        assert_eq!(
            trace["traceEvents"].as_array().unwrap().last().unwrap()["name"],
            "2 spans left out"
        );
    }

    #[test]
    fn spans_never_overlap_and_only_queues_that_run_at_once_get_rows_of_their_own() {
        let trace = written(9, "", &[(1, 0, 5), (1, 4, 9), (2, 2, 3), (3, 20, 21)]);
        let expected = [[10.0, 0.0, 5.0], [10.0, 5.0, 4.0], [11.0, 2.0, 1.0], [10.0, 20.0, 1.0]];
        assert_eq!(spans(&trace), expected);
    }

    proptest::proptest! {
        #[test]
        fn any_name_is_read_back_as_it_was(name in r#"(\PC|[\x00-\x1f"\\])*"#) {
            let trace = written(0, &name, &[]);
            proptest::prop_assert_eq!(trace["traceEvents"][0]["args"]["name"].as_str(), Some(&*name));
        }
    }
}
