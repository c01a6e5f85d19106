//! Geometries that miss the detector, and odd ones that do not.

use pinflow::View;
use pinflow_ct::{Backprojector, Matrix, Phantom, Volume, check_geometry};

use crate::support::{assert_fails, device};

const DETECTOR: [usize; 2] = [96, 128];

/// A view every 3 degrees of a full turn, from the sine, the cosine and the view's number.
fn orbit(view: impl Fn(f64, f64, f64) -> [f64; 12]) -> Vec<Matrix> {
    let matrix = |n: f64| {
        let (sin, cos) = (3.0 * n).to_radians().sin_cos();
        Matrix::from_rows(bytemuck::cast(view(sin, cos, n)))
    };
    (0..120).map(f64::from).map(matrix).collect()
}

/// A cone beam from 1000 away, whose central ray meets `column` and `row`, and which climbs by
/// `pitch` a view.
fn cone([row, column]: [f64; 2], pitch: f64) -> Vec<Matrix> {
    orbit(|sin, cos, n| {
        let w = [-cos, -sin, 0.0, 1000.0];
        let across = [-sin, cos, 0.0, 0.0];
        let up = [0.0, 0.0, 1.0, pitch * (60.0 - n)];
        let pixels = |axis: [f64; 4], at: f64| [0, 1, 2, 3].map(|i| 500.0 * axis[i] + at * w[i]);
        bytemuck::cast([pixels(across, column), pixels(up, row), w])
    })
}

fn check(matrices: &[Matrix], voxel: f64, detector: [usize; 2]) -> Result<(), String> {
    let volume = Volume::new([64; 3], voxel).unwrap();
    check_geometry(&volume, matrices, detector).map_err(|error| error.to_string())
}

#[test]
fn a_detector_may_see_only_part_of_the_volume() {
    let parallel = |pitch: f64| {
        orbit(move |sin, cos, n| {
            [cos, sin, 0.0, 64.0, 0.0, 0.0, 1.0, pitch * (n - 60.0), 0.0, 0.0, 0.0, 1.0]
        })
    };
    let phantom = Phantom::new([60, 96, 128]).unwrap();
    for (name, matrices, voxel, detector) in [
        ("the phantom", phantom.matrices().to_vec(), 4.0, DETECTOR),
        ("a volume five times too wide", cone([48.0, 64.0], 0.0), 20.0, DETECTOR),
        ("a detector beside the axis", cone([48.0, -10.0], 0.0), 3.0, DETECTOR),
        ("a single row", cone([0.0, 64.0], 0.0), 3.0, [1, 128]),
        ("a small volume in a long helix", cone([4.0, 64.0], 10.0), 0.1, [8, 128]),
        ("a parallel beam", parallel(0.0), 1.0, DETECTOR),
        ("a parallel helix", parallel(1.0), 1.0, DETECTOR),
        ("one view", cone([48.0, 64.0], 0.0)[..1].to_vec(), 3.0, DETECTOR),
    ] {
        assert_eq!(check(&matrices, voxel, detector), Ok(()), "{name}");
    }
}

#[test]
fn a_volume_that_misses_the_detector_is_refused() {
    let in_metres = orbit(|sin, cos, _| {
        [1e3 * cos, 1e3 * sin, 0.0, 64.0, 0.0, 0.0, 1e3, 48.0, 0.0, 0.0, 0.0, 1.0]
    });
    for matrices in [cone([-500.0, 64.0], 0.0), cone([48.0, 5000.0], 0.0), in_metres] {
        let message = check(&matrices, 3.0, DETECTOR).unwrap_err();
        assert!(message.contains("misses the detector"), "{message}");
    }
}

#[test]
fn astras_vectors_are_named_in_any_unit() {
    for [source, detector, pixel] in
        [[1000.0, 500.0, 3.2], [300.0, 0.0, 1.0], [0.5, 0.3, 2e-4], [1.0, 0.0, 1.0]]
    {
        let vectors = orbit(|sin, cos, _| {
            bytemuck::cast([
                [sin * source, -cos * source, 0.0],
                [-sin * detector, cos * detector, 0.0],
                [cos * pixel, sin * pixel, 0.0],
                [0.0, 0.0, pixel],
            ])
        });
        assert!(check(&vectors, 3.0, DETECTOR).unwrap_err().contains("ASTRA's vectors"));
    }
}

#[test]
fn a_job_and_a_session_refuse_astras_vectors_too() {
    let vectors = orbit(|sin, cos, _| {
        [1e3 * sin, -1e3 * cos, 0.0, -500.0 * sin, 500.0 * cos, 0.0, cos, sin, 0.0, 0.0, 0.0, 1.0]
    });
    // So small a volume does not reach what would be a source, which is refused in any case.
    let job = Backprojector::new(&device(), Volume::new([4; 3], 0.1).unwrap());
    let pixels = vec![1f32; vectors.len() * 64];
    let shape = [vectors.len(), 8, 8];
    let mut out = [0f32; 64];
    let views = View::new(&pixels).shaped(&shape).unwrap();
    assert_fails(job.run(views, &vectors, &mut out[..]), "ASTRA's vectors");
    let mut session = job.start(shape).unwrap();
    vectors.iter().for_each(|vectors| session.push(vectors, &pixels[..64]).unwrap());
    assert_fails(session.finish(&mut out[..]), "ASTRA's vectors");
}
