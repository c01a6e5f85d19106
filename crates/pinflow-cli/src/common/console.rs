//! Everything that is printed, and the end of the process.
//!
//! With `--json`, stdout gets exactly one document, whether the command succeeds, fails, is misused
//! or is interrupted. Nothing here panics when a stream is closed.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pinflow::Error;
use serde_json::{Value, json};

use super::{Failure, Result, interrupt};

static JSON: AtomicBool = AtomicBool::new(false);
static QUIET: AtomicBool = AtomicBool::new(false);

/// The output of a command that succeeded.
pub struct Outcome {
    /// For stdout with `--json`.
    pub json: Value,
    /// For stdout without `--json`. A job's summary goes to stderr instead, through [`say`].
    pub text: String,
}

pub fn set_json(json: bool) {
    JSON.store(json, Relaxed);
}

pub fn set_quiet(quiet: bool) {
    QUIET.store(quiet, Relaxed);
}

/// How often the command line has the flag with these names.
pub fn count_flag(names: &[&str]) -> usize {
    let options = std::env::args_os().take_while(|arg| arg != "--");
    options.filter(|arg| names.iter().any(|name| arg == name)).count()
}

/// Whether stdout is kept for one JSON document.
pub fn is_json() -> bool {
    JSON.load(Relaxed)
}

/// Whether progress and summaries are left out.
pub fn is_quiet() -> bool {
    QUIET.load(Relaxed)
}

/// Writes a line of progress or of a summary to stderr, except with `--quiet`.
pub fn say(line: impl Display) {
    if !is_quiet() {
        to_stderr(line);
    }
}

/// Writes a note to stderr, with `--quiet` too: it may say that the result is not what was meant.
pub fn note(note: impl Display) {
    to_stderr(format_args!("note: {note}"));
}

fn to_stderr(line: impl Display) {
    // There is nowhere left to report that stderr failed.
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Writes to stdout. A reader that has gone, as `head` does, is no failure.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::from(error).context("cannot write to stdout").into())
        }
        _ => Ok(()),
    }
}

/// Prints the result and ends the process. If two threads call it, only the first one prints.
pub fn exit(result: Result<Outcome>) -> ! {
    static PRINTING: Mutex<()> = Mutex::new(());
    let _only = PRINTING.lock();
    let printed = result.and_then(|Outcome { json, text }| {
        print(&if is_json() { format!("{json:#}\n") } else { text })
    });
    let Err(failure) = printed else { std::process::exit(0) };
    to_stderr(format_args!("error: {failure}"));
    print_json(&failure);
    interrupt::reraise_signal();
    std::process::exit(failure.status())
}

/// Ends the process with the help, the version, or what is wrong with the command line.
pub fn exit_unparsed(error: &clap::Error) -> ! {
    let _ = error.print();
    if error.use_stderr() {
        set_json(count_flag(&["--json"]) > 0);
        let text = error.to_string();
        let message = text.split("\n\n").next().unwrap_or_default();
        print_json(&Failure::usage(message.trim_start_matches("error: ").trim()));
    }
    std::process::exit(error.exit_code())
}

fn print_json(failure: &Failure) {
    if is_json() {
        let document = json!({ "error": failure.to_string(), "kind": failure.kind() });
        let _ = print(&format!("{document:#}\n"));
    }
}
