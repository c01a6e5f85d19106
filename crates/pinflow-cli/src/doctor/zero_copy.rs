//! Tries each placement of a shared array, by sending data through it both ways.

use pinflow::{Device, DeviceInfo, Error, ErrorKind, Placement, Result};
use serde_json::{Value, json};

const LEN: usize = 64 << 10;

pub struct Form {
    pub placement: Placement,
    /// Whether it is known to be zero copy, or why it does not work. Absent if it was not tried.
    outcome: Option<Result<bool>>,
}

pub fn try_all(gpu: &Device) -> Vec<Form> {
    let form = |placement| {
        let outcome = is_safe_to_try(placement, gpu.info()).then(|| round_trip(gpu, placement));
        Form { placement, outcome }
    };
    gpu.placements().into_iter().map(form).collect()
}

/// NVIDIA's managed memory and SVM migrate pages on faults, which not every virtual machine or
/// shared host supports. A diagnosis should not be what finds that out.
fn is_safe_to_try(placement: Placement, info: &DeviceInfo) -> bool {
    let is_nvidia = format!("{} {}", info.name, info.driver).to_lowercase().contains("nvidia");
    match placement {
        Placement::Managed => false,
        Placement::FineSvm | Placement::CoarseSvm => !is_nvidia,
        _ => true,
    }
}

fn round_trip(gpu: &Device, placement: Placement) -> Result<bool> {
    let queue = gpu.queue()?;
    let mut shared = gpu.shared_builder().placement(placement).zeros(LEN)?;
    let [there, back] = [1, 2].map(|n| (0..LEN as u32).map(|i| 3 * i + n).collect::<Vec<_>>());
    let mut array = gpu.buffer::<u32>(LEN)?;
    shared.host_overwrite()?.copy_from_slice(&there);
    shared.copy_to(&queue, &mut array)?;
    let arrived = array.to_vec()? == there;
    shared.copy_from(&queue, &*gpu.upload(&back)?)?;
    if !arrived || shared.host()? != back {
        return Err(Error::new(ErrorKind::Driver, "one side did not see what the other wrote"));
    }
    Ok(shared.is_zero_copy())
}

impl Form {
    pub fn verdict(&self) -> String {
        match &self.outcome {
            None => "offered, but not tried: it relies on the GPU's page faults".into(),
            Some(Ok(true)) => "works, with no copy".into(),
            Some(Ok(false)) if self.placement == Placement::Mirrored => {
                "works, by copying what is stale".into()
            }
            Some(Ok(false)) => "works, but the driver may keep a copy".into(),
            Some(Err(error)) => format!("does not work: {error}"),
        }
    }

    pub fn json(&self) -> Value {
        json!({
            "placement": self.placement.to_string(),
            "works": self.outcome.as_ref().map(Result::is_ok),
            "zero_copy": self.outcome.as_ref().and_then(|outcome| outcome.as_ref().ok()),
            "verdict": self.verdict(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_migrates_on_faults_is_left_alone_on_nvidia_cards() {
        let mut info = Device::list(pinflow::Api::Host).unwrap().remove(0);
        let tried = |info: &DeviceInfo| {
            [Placement::Managed, Placement::FineSvm, Placement::CoarseSvm, Placement::UseHostPtr]
                .map(|placement| is_safe_to_try(placement, info))
        };
        assert_eq!(tried(&info), [false, true, true, true]);
        info.name = "Tesla T4".into();
        info.driver = "NVIDIA CUDA 580".into();
        assert_eq!(tried(&info), [false, false, false, true]);
    }
}
