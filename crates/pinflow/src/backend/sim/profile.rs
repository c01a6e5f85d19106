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

    fn name(self) -> &'static str {
        match self {
            Self::Discrete => "discrete",
            Self::PinLimited => "pin-limited",
            Self::Mali => "mali",
            Self::MaliImport => "mali-import",
            Self::Jetson => "jetson",
            Self::OldJetson => "old-jetson",
        }
    }

    pub(super) fn can_register(self) -> bool {
        matches!(self, Self::Discrete | Self::PinLimited | Self::Jetson)
    }

    pub(super) fn shares_memory(self) -> bool {
        !matches!(self, Self::Discrete | Self::PinLimited)
    }

    pub(super) fn caches_pinned(self) -> bool {
        self != Self::OldJetson
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Profile {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|known| known.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|known| known.name()).collect();
            Error::invalid(format!("no sim profile is called `{name}`: use {}", names.join(", ")))
        })
    }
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
    pub prints_violations: bool,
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
            prints_violations: false,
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
        let own = if self.profile == Profile::PinLimited { 32 * MIB } else { usize::MAX };
        self.pin_limit.unwrap_or(own)
    }

    pub fn info(&self) -> DeviceInfo {
        DeviceInfo {
            api: Api::Sim,
            index: 0,
            name: format!("simulated {} GPU, seed {}", self.profile, self.seed),
            driver: concat!("pinflow ", env!("CARGO_PKG_VERSION")).into(),
            is_gpu: true,
            memory: self.memory,
            max_allocation: self.memory,
            shares_memory: self.profile.shares_memory(),
            can_register: self.profile.can_register(),
            pci_address: None,
        }
    }
}
