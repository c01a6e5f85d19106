//! The options that choose a device and set its budgets.

use pinflow::{Bytes, Device, Error, ErrorKind};

use super::{Failure, Result};

/// The least pinned memory that holds a staging ring for each direction.
const LEAST_PINNED: Bytes = Bytes(32 << 10);

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// auto, cuda[:N], opencl[:N] or host [default: PINFLOW_DEVICE, or auto]
    #[arg(long, value_name = "NAME")]
    pub device: Option<String>,

    /// The most device memory to use, like 64MiB, 1.5G or 500mb [default: all]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub device_memory: Option<Bytes>,

    /// The most page-locked host memory to use [default: a quarter of RAM]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub pinned: Option<Bytes>,
}

impl DeviceArgs {
    /// The name that the option or the environment gives, unless that is `auto`.
    pub fn named(&self) -> Option<String> {
        let name = self.device.clone().or_else(|| std::env::var("PINFLOW_DEVICE").ok())?;
        Some(name.trim().to_ascii_lowercase()).filter(|name| !matches!(&**name, "" | "auto"))
    }

    /// Sets the budgets and opens the device.
    pub fn open(&self) -> Result<Device> {
        self.open_named(self.device.as_deref())
    }

    /// Like [`open`](Self::open), with `name` in the place of `--device`.
    pub fn open_named(&self, name: Option<&str>) -> Result<Device> {
        if let Some(pinned) = self.pinned {
            if pinned < LEAST_PINNED {
                let message = format!(
                    "a --pinned budget of {pinned} is too small to stage anything through. Raise \
                     it to at least {LEAST_PINNED}; 64 MiB gives full speed"
                );
                return Err(Error::new(ErrorKind::OutOfMemory, message).into());
            }
            pinflow::set_pinned_budget(pinned.0);
        }
        let builder = Device::builder().memory(self.device_memory.map_or(usize::MAX, |m| m.0));
        let opened = name.map_or_else(|| builder.best(), |name| builder.open(name));
        opened.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => Failure::usage(error),
            _ => error.into(),
        })
    }
}
