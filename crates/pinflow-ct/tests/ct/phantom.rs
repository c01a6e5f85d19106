//! Backprojection gives the synthetic phantom back.

use pinflow_ct::{Backprojector, Phantom, Volume};

use crate::support::device;

/// The share of the head's voxels, of those 3 mm or more from an edge, that are within 2%.
fn share_within_two_percent(shape: [usize; 3], edge: usize) -> f64 {
    let (phantom, volume) = (Phantom::new(shape).unwrap(), Volume::rabbitct(edge).unwrap());
    let mut out = vec![f32::NAN; edge.pow(3)];
    Backprojector::new(&device(), volume).run(&phantom, phantom.matrices(), &mut out).unwrap();
    let (mut judged, mut good) = (0, 0);
    for (at, &found) in out.iter().enumerate() {
        let centre = volume.position([at % edge, at / edge % edge, at / edge / edge]);
        let wanted = phantom.density(centre);
        let same_towards = |way: i32| {
            let way = [way % 3 - 1, way / 3 % 3 - 1, way / 9 - 1].map(f64::from);
            let step = 3.0 / way.iter().map(|n| n * n).sum::<f64>().sqrt().max(1.0);
            phantom.density([0, 1, 2].map(|axis| centre[axis] + step * way[axis])) == wanted
        };
        if wanted > 0.0 && (0..27).all(same_towards) {
            judged += 1;
            good += i32::from((f64::from(found) / wanted - 1.0).abs() <= 0.02);
        }
    }
    assert!(judged as usize > out.len() / 12, "only {judged} voxels were judged");
    println!("{good} of {judged} voxels are within 2%");
    f64::from(good) / f64::from(judged)
}

#[test]
fn a_small_scan_reconstructs_the_densities() {
    assert!(share_within_two_percent([181, 181, 235], 47) > 0.95);
}

#[test]
#[ignore = "takes a minute of CPU time"]
fn the_full_scan_reconstructs_the_densities() {
    assert!(share_within_two_percent(Phantom::FULL_SIZE, 256) > 0.95);
}

#[test]
fn the_head_has_the_original_densities_and_lies_inside_every_view() {
    let volume = Volume::rabbitct(64).unwrap();
    for shape @ [_, height, width] in [Phantom::FULL_SIZE, [7, 400, 100], [7, 100, 400]] {
        let phantom = Phantom::new(shape).unwrap();
        for (y, wanted) in [(0.0, 1.02), (35.0, 1.03), (89.0, 2.0), (93.0, 0.0)] {
            assert!((phantom.density([0.0, y, 0.0]) - wanted).abs() < 1e-12);
        }
        let voxels = (0..1 << 18).map(|at| volume.position([at % 64, at / 64 % 64, at / 4096]));
        for [x, y, z] in voxels.filter(|&at| phantom.density(at) == 2.0) {
            for matrix in phantom.matrices() {
                let [u, v, w] = matrix.rows().map(|[a, b, c, d]| a * x + b * y + c * z + d);
                assert!((1.0..width as f64 - 2.0).contains(&(u / w)));
                assert!((1.0..height as f64 - 2.0).contains(&(v / w)));
            }
        }
    }
}

#[test]
fn any_range_of_the_views_reads_as_part_of_the_whole() {
    let phantom = Phantom::new([3, 11, 13]).unwrap();
    let (mut all, mut part) = ([0f32; 3 * 11 * 13], [0f32; 150]);
    pinflow::read_into(&phantom, 0, &mut all).unwrap();
    for first in 0..=all.len() - part.len() {
        pinflow::read_into(&phantom, first, &mut part).unwrap();
        assert_eq!(part, all[first..][..150]);
    }
}
