//! Who owns which memory, who is still using it, and how much of it there may be.
#![allow(unsafe_code)]

mod block;
mod budget;
mod device_pool;
mod fence;
mod free_lists;
mod host_block;
mod host_pool;
mod lease;
mod lent;
mod pinned;
mod registration;

pub(crate) use block::{Block, Dependency, Mode};
pub(crate) use budget::Charge;
pub use budget::Usage;
pub(crate) use device_pool::DevicePool;
pub(crate) use fence::Fence;
pub(crate) use host_block::HostBlock;
pub use host_block::fault_in;
pub(crate) use host_pool::{HostPool, charge as charge_pinned};
pub use host_pool::{pinned_usage, set_pinned_budget};
pub(crate) use lease::Lease;
pub use pinned::Pinned;
pub(crate) use registration::{Registration, registration_cost};
