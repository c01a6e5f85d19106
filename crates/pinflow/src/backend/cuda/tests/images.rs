//! Image stacks, through the public API.

use super::assert_fails;
use crate::ErrorKind::{InvalidInput, OutOfMemory, OutOfRange, Unsupported};
use crate::backend::cuda::api::CUDA_ERROR_OUT_OF_MEMORY;
use crate::backend::cuda::stand_in::StandIn;
use crate::{Device, Region};

fn open(driver: &StandIn) -> Device {
    Device::with_backend(driver.open(0).unwrap(), &Device::builder().memory(1 << 20)).unwrap()
}

#[test]
fn images_count_against_the_budget_and_are_reused_only_as_images_of_their_shape() {
    let driver = StandIn::new();
    let gpu = open(&driver);
    let images = gpu.images([3, 256, 256]).unwrap();
    assert_eq!(gpu.usage().used, 3 << 18);
    assert_fails(gpu.images([2, 256, 256]), OutOfMemory, &["budget"]);
    drop(images);
    drop(gpu.images([3, 256, 256]).unwrap());
    assert_eq!(driver.machine().calls["cuArray3DCreate_v2"], 1);
    drop(gpu.images([3, 128, 512]).unwrap());
    assert_eq!(driver.machine().calls["cuArray3DCreate_v2"], 2);
    assert_eq!(gpu.zeros::<f32>(3 << 16).unwrap().to_vec().unwrap(), vec![0.0; 3 << 16]);
    drop(gpu);
    driver.assert_clean();
}

#[test]
fn only_whole_images_that_fit_are_copied_and_none_is_copied_out() {
    let driver = StandIn::new();
    let gpu = open(&driver);
    let (queue, mut images) = (gpu.queue().unwrap(), gpu.images([3, 2, 4]).unwrap());
    let mut two = gpu.upload(&[1f32; 16]).unwrap();
    queue.copy_to_images(&two, &mut images, 1).unwrap();
    assert_fails(queue.copy_to_images(&two, &mut images, 2), OutOfRange, &["stack of 3"]);
    two.reshape(&[2, 4, 2]).unwrap();
    for wrong in [&*two, &gpu.upload(&[1f32; 9]).unwrap(), &gpu.upload(&[1u32; 8]).unwrap()] {
        assert_fails(queue.copy_to_images(wrong, &mut images, 0), InvalidInput, &["whole images"]);
    }
    let out = queue.submit((images.read(), two.write()), |stream, (images, to)| {
        stream.copy(images, to, Region::new(8))
    });
    assert_fails(out, InvalidInput, &["only a kernel"]);
    assert_eq!(driver.machine().calls["cuMemcpy3DAsync_v2"], 1);
    drop((two, images, queue, gpu));
    driver.assert_clean();
}

#[test]
fn a_stack_that_cannot_be_made_is_refused_and_leaves_nothing_behind() {
    let driver = StandIn::new();
    let gpu = open(&driver);
    assert_fails(gpu.images([2049, 1, 1]), Unsupported, &["at most [2048, 32768, 32768]"]);
    assert_fails(gpu.images([1, 0, 1]), InvalidInput, &["no pixels"]);
    assert_fails(Device::open("host").unwrap().images([1; 3]), Unsupported, &["host has no"]);
    driver.fail("cuTexObjectCreate", CUDA_ERROR_OUT_OF_MEMORY);
    assert_fails(gpu.images([1; 3]), OutOfMemory, &["create a texture"]);
    assert_eq!(gpu.usage().used, 0);
    drop(gpu);
    driver.assert_clean();
}
