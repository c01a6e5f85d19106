//! Listing devices, and finding a backend by the device's name.

use std::sync::Arc;

use crate::backend::{Backend, cuda, host, opencl};
use crate::{Api, Device, DeviceInfo, Error, ErrorKind, Result};

impl Device {
    /// The devices of one driver interface. The error says why there are none.
    pub fn list(api: Api) -> Result<Vec<DeviceInfo>> {
        match api {
            Api::Cuda => cuda::discover(),
            Api::OpenCl => opencl::discover(),
            Api::Host => Ok(vec![host::info()]),
            Api::Sim => {
                Err(Error::new(ErrorKind::Unavailable, "simulated devices are made on request"))
            }
        }
    }
}

/// Calls `finish` with the backend called `name`. For `auto`, tries each until `finish` succeeds.
pub(super) fn open<T>(name: &str, finish: impl Fn(Arc<dyn Backend>) -> Result<T>) -> Result<T> {
    let lower = name.trim().to_ascii_lowercase();
    let (api, rest) =
        lower.split_once(':').map_or((&*lower, None), |(api, rest)| (api, Some(rest)));
    let index = rest.map_or(Some(0), |rest| rest.trim().parse().ok());
    match (api.trim(), index) {
        ("auto", _) if rest.is_none() => {
            first_gpu(&finish).map_or_else(|| finish(host::open()), Ok)
        }
        ("host" | "cpu", Some(0)) => finish(host::open()),
        ("cuda", Some(index)) => finish(cuda::open(index)?),
        ("opencl", Some(index)) => finish(opencl::open(index)?),
        #[cfg(any(test, feature = "sim"))]
        ("sim", _) => finish(crate::backend::sim::open(rest.unwrap_or_default())?),
        #[cfg(not(any(test, feature = "sim")))]
        ("sim", _) => Err(Error::new(
            ErrorKind::Unavailable,
            "this build has no simulated device: turn on pinflow's `sim` feature",
        )),
        _ => Err(Error::invalid(format!(
            "{name:?} is not a device: use auto, cuda, cuda:N, opencl, opencl:N or host"
        ))),
    }
}

fn first_gpu<T>(finish: impl Fn(Arc<dyn Backend>) -> Result<T>) -> Option<T> {
    // Lazy, so that a machine with CUDA never loads its OpenCL drivers.
    let devices =
        [Api::Cuda, Api::OpenCl].into_iter().flat_map(|api| Device::list(api).unwrap_or_default());
    devices.filter(|info| info.is_gpu).find_map(|info| {
        let open = if info.api == Api::Cuda { cuda::open } else { opencl::open };
        let opened = open(info.index).and_then(&finish);
        opened.inspect_err(|error| tracing::warn!("passing over {info}: {error}")).ok()
    })
}
