//! Writes a timeline in the Trace Event Format, which Perfetto and `chrome://tracing` open.
//!
//! Those viewers drop a span that partly overlaps another on its track, so none does.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, Write};
use std::time::Instant;

use serde_json::json;

use super::{Activity, Span, Timeline, Track};

/// Viewers group tracks by process.
const DEVICE: u32 = 1;
const HOST: u32 = 2;
/// Viewers take a thread with its process's number for the main one, and sort by number.
const FIRST_ROW: usize = 10;

impl Timeline {
    pub(crate) fn write(mut self, device: &str, to: impl Write) -> io::Result<()> {
        self.spans.sort_by_key(|span| (span.track, span.start, Reverse(span.end)));
        self.spans.chunk_by_mut(|a, b| a.track == b.track).for_each(keep_apart);
        let (rows, names) = self.rows();
        let left_out = self.left_out;
        let nanos = |time: Instant| time.saturating_duration_since(self.started).as_nanos() as f64;

        let name = |key, pid, tid, name: &str| json!({ "name": key, "ph": "M", "pid": pid, "tid": tid, "args": { "name": name } });
        let processes = [(DEVICE, device), (HOST, "host threads: read, fill, step and drain")];
        let processes = processes.map(|(pid, text)| name("process_name", pid, 0, text));
        let threads = names.iter().zip(FIRST_ROW..);
        let threads = threads.map(|((pid, text), tid)| name("thread_name", *pid, tid, text));
        let spans = self.spans.iter().map(|span| {
            let row = rows[&span.track];
            let mut event = json!({
                "name": span.activity.name(), "ph": "X", "pid": names[row].0, "tid": FIRST_ROW + row,
                "ts": nanos(span.start) / 1e3, "dur": (nanos(span.end) - nanos(span.start)) / 1e3,
            });
            if span.bytes > 0 {
                event["args"] = json!({ "bytes": span.bytes });
            }
            event
        });
        let last = self.spans.iter().map(|span| span.end).max().map_or(0.0, nanos) / 1e3;
        let text = format!("{left_out} spans left out");
        let notice = json!({ "name": text, "ph": "i", "s": "p", "pid": DEVICE, "ts": last });

        let mut to = io::BufWriter::new(to);
        write!(to, r#"{{"displayTimeUnit":"ms","otherData":{{"spans_left_out":{left_out}}},"#)?;
        let events = processes.into_iter().chain(threads).chain(spans);
        for (index, event) in events.chain((left_out > 0).then_some(notice)).enumerate() {
            write!(to, "{}\n{event}", if index == 0 { "\n\"traceEvents\":[" } else { "," })?;
        }
        writeln!(to, "\n]}}")?;
        to.flush()
    }

    /// The row of each track, and the process and name of each row. Queues that are used one after
    /// the other share a row, so that many short jobs do not make as many rows.
    fn rows(&self) -> (HashMap<Track, usize>, Vec<(u32, String)>) {
        let mut rows = HashMap::new();
        let mut names = Vec::new();
        let mut busy_until = Vec::<(Activity, Instant)>::new();
        let mut threads = Vec::new();
        let mut queues = Vec::new();
        for spans in self.spans.chunk_by(|a, b| a.track == b.track) {
            let Span { track, start, .. } = spans[0];
            match track {
                Track::Thread(id) => threads.push((self.thread_names[&id].clone(), id)),
                Track::Queue(activity, _) => {
                    queues.push((activity, start, spans[spans.len() - 1].end, track));
                }
            }
        }
        queues.sort();
        for (activity, start, end, track) in queues {
            let free = busy_until.iter().position(|row| row.0 == activity && row.1 <= start);
            let row = free.unwrap_or_else(|| {
                let name = match busy_until.iter().filter(|row| row.0 == activity).count() {
                    0 => activity.name(),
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

/// Removes the overlaps of microseconds that clock corrections leave between a queue's spans. A
/// thread's spans are left alone: they nest, as its calls do.
fn keep_apart(track: &mut [Span]) {
    let mut free = track[0].start;
    for span in track.iter_mut().filter(|span| matches!(span.track, Track::Queue(..))) {
        span.start = span.start.max(free);
        span.end = span.end.max(span.start);
        free = span.end;
    }
}

impl Activity {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::Value;

    use super::*;

    fn written(limit: usize, device: &str, kernels: &[(u64, u64, u64)]) -> Value {
        let mut timeline = Timeline::new(limit);
        let mut text = Vec::new();
        for &(queue, start, end) in kernels {
            let [start, end] = [start, end].map(|t| timeline.started + Duration::from_micros(t));
            let activity = Activity::Kernel;
            let track = Track::Queue(activity, queue);
            timeline.add(Span { track, activity, start, end, bytes: 0 });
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
