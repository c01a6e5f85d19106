//! The `pinflow` command. Each subcommand is a module, and [`common`] holds what they share.

mod common;

mod bench;
mod ct;
mod devices;
mod doctor;
mod info;
mod run;

use clap::{Parser, Subcommand};

use common::{Failure, Outcome, Result, console, interrupt};

/// Moves data between host and GPU at the speed of the link.
#[derive(Parser)]
#[command(name = "pinflow", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Print one JSON document on stdout
    #[arg(long, global = true, display_order = 900)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Stream files through the device, with a built-in operation or your own kernel
    Run(Box<run::Args>),
    /// Show the format, shape, element type and size of files
    Info(info::Args),
    /// List the devices, and why a driver has none
    Devices(devices::Args),
    /// Show in a few seconds what this machine can do, and what holds it back
    Doctor(doctor::Args),
    /// Measure every route beside the link and the naive ways
    Bench(bench::Args),
    /// Write a synthetic cone-beam CT scan, as a RabbitCT file
    Phantom(ct::phantom::Args),
    /// Backproject a cone-beam CT scan into a volume
    Backproject(Box<ct::backproject::Args>),
}

impl Command {
    fn execute(self) -> Result<Outcome> {
        match self {
            Self::Run(args) => run::execute(&args),
            Self::Info(args) => info::execute(&args),
            Self::Devices(args) => devices::execute(&args),
            Self::Doctor(args) => doctor::execute(&args),
            Self::Bench(args) => bench::execute(&args),
            Self::Phantom(args) => ct::phantom::execute(&args),
            Self::Backproject(args) => ct::backproject::execute(&args),
        }
    }
}

fn main() {
    let cli = Cli::try_parse().unwrap_or_else(|error| console::exit_unparsed(&error));
    console::set_json(cli.json);
    // The parser allows it once before the subcommand and once after.
    if console::json_flags() > 1 {
        console::exit(Err(Failure::usage("the argument '--json' cannot be used multiple times")));
    }
    console::exit(interrupt::watch().and_then(|()| cli.command.execute()))
}
