//! `pinflow devices`: every device, and the reason for each driver that has none.

use pinflow::{Api, Bytes, Device, DeviceInfo};
use serde_json::{Value, json};

use crate::common::{DeviceArgs, Outcome, Result};

#[derive(clap::Args)]
pub struct Args {
    /// Mark this device as the selected one, and fail if it is missing
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
}

pub fn execute(args: &Args) -> Result<Outcome> {
    let (devices, missing) = survey();
    let choice = DeviceArgs { device: args.device.clone(), ..DeviceArgs::default() };
    let selected = match (&args.device, choice.named()) {
        (Some(_), _) => Some(choice.open()?.info().id()),
        // A wrong PINFLOW_DEVICE is a reason to want the list.
        (None, Some(_)) => choice.open().ok().map(|device| device.info().id()),
        (None, None) => devices.iter().find(|d| d.is_gpu).or(devices.last()).map(DeviceInfo::id),
    };

    let width = devices.iter().map(|info| info.name.chars().count()).max().unwrap_or(0);
    let mut text = String::new();
    for info @ DeviceInfo { name, driver, .. } in &devices {
        let mark = if selected == Some(info.id()) { '*' } else { ' ' };
        let id = info.id();
        let memory = Bytes(info.memory);
        let kind = if info.is_gpu { "GPU" } else { "CPU" };
        text += &format!("{mark} {id:<9} {name:<width$}  {kind}  {memory:>9}  {driver}\n");
    }
    for (api, reason) in &missing {
        text += &format!("  {api:<9} unavailable: {reason}\n");
    }
    Ok(Outcome { json: to_json(&devices, &missing, selected), text })
}

/// Every device, and why each other interface has none.
pub fn survey() -> (Vec<DeviceInfo>, Vec<(Api, String)>) {
    let mut devices = Vec::new();
    let mut missing = Vec::new();
    for api in [Api::Cuda, Api::OpenCl, Api::Host] {
        match Device::list(api) {
            Ok(found) if found.is_empty() => missing.push((api, "no device found".into())),
            Ok(found) => devices.extend(found),
            Err(error) => missing.push((api, error.to_string())),
        }
    }
    (devices, missing)
}

pub fn to_json(
    devices: &[DeviceInfo],
    missing: &[(Api, String)],
    selected: Option<String>,
) -> Value {
    let unavailable =
        |(api, reason): &(Api, _)| json!({ "api": api.to_string(), "reason": reason });
    json!({
        "devices": devices.iter().map(describe).collect::<Value>(),
        "selected": selected,
        "unavailable": missing.iter().map(unavailable).collect::<Value>(),
    })
}

fn describe(info: &DeviceInfo) -> Value {
    json!({
        "id": info.id(),
        "api": info.api.to_string(),
        "name": info.name,
        "driver": info.driver,
        "is_gpu": info.is_gpu,
        "memory_bytes": info.memory,
        "max_allocation_bytes": info.max_allocation,
        "shares_memory": info.shares_memory,
        "pci_address": info.pci_address,
    })
}
