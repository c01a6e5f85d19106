//! What kind of machine is simulated.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::backend::{Api, DeviceInfo};
use crate::{Error, Result};

const MIB: usize = 1 << 20;

/// A kind of GPU and driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Profile {
    /// A card with memory of its own, on Linux.
    #[default]
    Discrete,
    /// A card whose driver pins little, as under WSL2: 32 MiB in all, and nothing read-only.
    PinLimited,
    /// A GPU that shares the host's memory, registers none, and maps a buffer at a new address
    /// each time. It has no SVM, and hides copies behind a buffer over host memory.
    Mali,
    /// The same with `cl_arm_import_memory`, which gives whole host pages to the GPU.
    MaliImport,
    /// A Jetson from Xavier on: it shares the host's memory, and the CPU caches what is pinned.
    Jetson,
    /// A Jetson Nano, TX1 or TX2: it shares the host's memory, registers none, and the CPU does not
    /// cache what is pinned.
    OldJetson,
}

impl Profile {
    /// Every profile.
    pub const ALL: &[Self] = &[
        Self::Discrete,
        Self::PinLimited,
        Self::Mali,
        Self::MaliImport,
        Self::Jetson,
        Self::OldJetson,
    ];

    pub(super) fn traits(self) -> Traits {
        let discrete = Traits {
            name: "discrete",
            pin_limit: usize::MAX,
            can_register: true,
            registers_read_only: true,
            shares_memory: false,
            caches_pinned: true,
            maps_buffers: false,
            imports: false,
        };
        match self {
            Self::Discrete => discrete,
            Self::PinLimited => Traits {
                name: "pin-limited",
                pin_limit: 32 * MIB,
                registers_read_only: false,
                ..discrete
            },
            Self::Mali => Traits {
                name: "mali",
                can_register: false,
                shares_memory: true,
                maps_buffers: true,
                ..discrete
            },
            Self::MaliImport => {
                Traits { name: "mali-import", imports: true, ..Self::Mali.traits() }
            }
            Self::Jetson => Traits { name: "jetson", shares_memory: true, ..discrete },
            Self::OldJetson => Traits {
                name: "old-jetson",
                can_register: false,
                shares_memory: true,
                caches_pinned: false,
                ..discrete
            },
        }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.traits().name)
    }
}

impl FromStr for Profile {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|known| known.traits().name.eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|known| known.traits().name).collect();
            Error::invalid(format!("no sim profile is called `{name}`: use {}", names.join(", ")))
        })
    }
}

/// How a profile differs from the others.
#[derive(Clone, Copy, Debug)]
pub(super) struct Traits {
    pub name: &'static str,
    pub pin_limit: usize,
    pub can_register: bool,
    pub registers_read_only: bool,
    pub shares_memory: bool,
    pub caches_pinned: bool,
    /// Whether it shares memory in OpenCL's way, and not CUDA's.
    pub maps_buffers: bool,
    pub imports: bool,
}

/// Everything that a simulation is built from.
#[derive(Clone, Debug)]
pub(super) struct Config {
    pub seed: u64,
    pub profile: Profile,
    pub memory: usize,
    pub pin_limit: Option<usize>,
    pub link_rate: Option<usize>,
    pub kernel_time: Option<Duration>,
    /// Whether violations go to standard error too, because nobody holds a `Sim` to ask.
    pub loud: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            seed: 0,
            profile: Profile::default(),
            memory: 16 * 1024 * MIB,
            pin_limit: None,
            link_rate: None,
            kernel_time: None,
            loud: false,
        }
    }
}

impl Config {
    /// Reads nothing, `SEED` or `SEED:PROFILE`.
    pub fn parse(spec: &str) -> Result<Self> {
        let (seed, profile) = spec.split_once(':').map_or((spec, None), |(s, p)| (s, Some(p)));
        let seed = if spec.is_empty() { Ok(0) } else { seed.parse() }.map_err(|_| {
            Error::invalid(format!("`{seed}` is not a seed: write sim, sim:7 or sim:7:pin-limited"))
        })?;
        let profile = profile.map(str::parse).transpose()?.unwrap_or_default();
        Ok(Self { seed, profile, ..Self::default() })
    }

    pub fn pin_limit(&self) -> usize {
        self.pin_limit.unwrap_or(self.profile.traits().pin_limit)
    }

    pub fn info(&self) -> DeviceInfo {
        let traits = self.profile.traits();
        DeviceInfo {
            api: Api::Sim,
            index: 0,
            name: format!("simulated {} GPU, seed {}", traits.name, self.seed),
            driver: concat!("pinflow ", env!("CARGO_PKG_VERSION")).into(),
            is_gpu: true,
            memory: self.memory,
            max_allocation: self.memory,
            shares_memory: traits.shares_memory,
            can_register: traits.can_register,
            pci_address: None,
        }
    }
}
