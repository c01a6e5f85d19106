//! What a finished job says: a few lines on stderr, and its JSON report.

use std::path::Path;

use pinflow::{Api, Bytes, Device, Layout, Report};
use serde_json::json;

use super::{DeviceArgs, Outcome, console, counted};

pub struct Summary<'a> {
    pub device: &'a Device,
    pub device_args: &'a DeviceArgs,
    pub report: &'a Report,
    pub output: &'a Path,
    pub layout: &'a Layout,
    /// Notices about the input and the result. The device's notices are added to them.
    pub notices: &'a [String],
}

impl Summary<'_> {
    /// Prints the summary. A command may add its own keys to the JSON that it gets back.
    pub fn print(&self) -> Outcome {
        let Self { device, report, output, layout, .. } = *self;
        let info = device.info();
        let seconds = report.elapsed.as_secs_f64();
        let notices = [self.notices, &device.notices()].concat();
        let up = Bytes(report.bytes_uploaded);
        let down = Bytes(report.bytes_downloaded);
        let rate = |bytes: Bytes| bytes.0 as f64 / 1e9 / seconds.max(1e-9);
        let choice = match (self.device_args.named(), info.api) {
            (Some(_), _) => "",
            (None, Api::Host) => ", as no GPU was found; `pinflow devices` says why",
            (None, _) => ", chosen automatically",
        };

        let row = |name: &str, text: String| console::say(format_args!("  {name:<12}{text}"));
        let records = counted(report.records, "record");
        console::say(format_args!("Wrote {} ({layout}) from {records}", output.display()));
        row("device", format!("{info}{choice}"));
        let elapsed = report.elapsed;
        let up_rate = rate(up);
        let down_rate = rate(down);
        row(
            "moved",
            format!("{up} up, {down} down in {elapsed:.1?} ({up_rate:.2} + {down_rate:.2} GB/s)"),
        );
        if report.wire != pinflow::Wire::Plain {
            let rate = report.bytes_delivered as f64 / 1e9 / seconds;
            let delivered = Bytes(report.bytes_delivered);
            row("wire", format!("{}: {delivered} on the device ({rate:.2} GB/s)", report.wire));
        }
        if report.cache_hits > 0 {
            row("cache", format!("served {}", counted(report.cache_hits, "record")));
        }
        let pinned = Bytes(report.peak_pinned_bytes);
        let on_device = Bytes(report.peak_device_bytes);
        row("memory", format!("{pinned} pinned, {on_device} on the device"));
        row("route", format!("{}: {}", report.route, report.reason));
        row("bottleneck", format!("{}: {}", report.bottleneck, report.advice()));
        notices.iter().for_each(console::note);

        let json = json!({
            "device": info.id(),
            "device_name": info.name,
            "output": output.to_string_lossy(),
            "shape": layout.shape(),
            "dtype": layout.dtype().name(),
            "records": report.records,
            "seconds": seconds,
            "bytes_read": report.bytes_read,
            "bytes_uploaded": report.bytes_uploaded,
            "bytes_downloaded": report.bytes_downloaded,
            "bytes_staged": report.bytes_staged,
            "bytes_delivered": report.bytes_delivered,
            "wire": report.wire.to_string(),
            "peak_pinned_bytes": report.peak_pinned_bytes,
            "peak_device_bytes": report.peak_device_bytes,
            "cache_hits": report.cache_hits,
            "route": report.route.to_string(),
            "reason": report.reason,
            "bottleneck": report.bottleneck.to_string(),
            "advice": report.advice(),
            "notices": notices,
        });
        Outcome { json, text: String::new() }
    }
}
