//! The result is the formula's, however the views arrive and the work is divided.

use pinflow::{Device, ViewMut};
use pinflow_ct::{Backprojector, Matrix, Volume};

use crate::support::{Case, device, relative_error};

fn pulled(job: &Backprojector, case: &Case) -> Vec<f32> {
    let mut out = case.poisoned();
    job.run(case.stack(), &case.matrices, &mut out).unwrap();
    out
}

fn pushed(job: &Backprojector, case: &Case) -> Vec<f32> {
    let (mut session, mut out) = (job.start(case.shape).unwrap(), case.poisoned());
    case.each_view().for_each(|(matrix, view)| session.push(matrix, view).unwrap());
    session.finish(&mut out).unwrap();
    out
}

#[test]
fn tilted_scans_of_sizes_that_divide_by_nothing_match_the_formula() {
    let device = device();
    for (shape, size) in [
        ([37, 53, 67], [41, 23, 19]),
        ([211, 9, 11], [35, 29, 43]),
        ([3, 960, 1248], [67, 59, 61]),
        ([9, 1, 1], [5, 3, 2]),
        ([1, 5, 4], [7, 9, 3]),
        ([17, 2, 31], [1, 1, 1]),
    ] {
        let case = Case::new(shape, size);
        let wanted = case.by_formula();
        for exact in [false, true] {
            let job = Backprojector::new(&device, case.volume).exact(exact);
            let limit = if job.prepare(shape).unwrap().textures { 5e-3 } else { 1e-4 };
            let error = relative_error(&pulled(&job, &case), &wanted);
            assert!(error < limit, "{shape:?} into {size:?}, exact {exact}: {error}");
        }
    }
}

#[test]
fn a_view_fades_to_zero_over_one_pixel_beyond_each_edge() {
    let mut case = Case::new([1, 8, 8], [41, 41, 1]);
    case.views = vec![4.0; 64];
    case.volume = Volume::new([41, 41, 1], 0.25).unwrap().with_origin([-1.5, -1.5, 0.0]).unwrap();
    let rows = [[2.0, 0.0, 0.0, 0.0], [0.0, 2.0, 0.0, 0.0], [0.0, 0.0, 0.0, 2.0]];
    case.matrices = vec![Matrix::from_rows(rows)];
    let profile: [f64; 41] =
        std::array::from_fn(|i| (i.min(40 - i) as f64 - 2.0).clamp(0.0, 4.0) / 4.0);
    let wanted = profile.map(|down| profile.map(|across| down * across));
    for exact in [false, true] {
        let found = pulled(&Backprojector::new(&device(), case.volume).exact(exact), &case);
        assert!(relative_error(&found, wanted.as_flattened()) < 1e-6, "exact {exact}: {found:?}");
    }
}

#[test]
fn every_budget_gives_the_same_bits_within_that_budget() {
    // The first has more views than volume, and the second more volume than views.
    for (case, budgets) in [
        (Case::new([19, 53, 67], [41, 37, 13]), &[(80, true), (120, true), (400, false)][..]),
        (Case::new([139, 8, 9], [29, 23, 37]), &[(120, false), (700, false)]),
    ] {
        for exact in [false, true] {
            let wanted = pulled(&Backprojector::new(&device(), case.volume).exact(exact), &case);
            for (budget, in_slabs) in budgets.iter().map(|&(kib, slabs)| (kib << 10, slabs)) {
                let device = Device::builder().memory(budget).best().unwrap();
                let job = Backprojector::new(&device, case.volume).exact(exact);
                assert_eq!(job.prepare(case.shape).unwrap().passes > 1, in_slabs, "{budget}");
                assert!(pulled(&job, &case) == wanted, "pulled within {budget}");
                assert!(pushed(&job, &case) == wanted, "pushed within {budget}");
                assert!(device.usage().peak <= budget);
            }
        }
    }
}

#[test]
fn views_of_any_type_may_change_as_soon_as_they_are_pushed() {
    let mut case = Case::new([50, 100, 130], [20, 21, 22]);
    case.views.iter_mut().for_each(|value| *value = (value.abs() * 60_000.0).floor());
    let job = Backprojector::new(&device(), case.volume);
    let (mut session, mut out) = (job.start(case.shape).unwrap(), case.poisoned());
    for (index, (matrix, view)) in case.each_view().enumerate() {
        let mut wide: Vec<f64> = view.iter().map(|&value| value.into()).collect();
        let mut narrow: Vec<u16> = view.iter().map(|&value| value as u16).collect();
        match index % 3 {
            0 => session.push(matrix, &wide).unwrap(),
            1 => session.push(matrix, &narrow).unwrap(),
            _ => session.push(matrix, view).unwrap(),
        }
        wide.as_mut_slice().fill(f64::NAN);
        narrow.as_mut_slice().fill(0);
    }
    let report = session.finish(ViewMut::new(&mut out).shaped(&[22, 21, 20]).unwrap()).unwrap();
    assert!(out == pulled(&job, &case));
    assert_eq!((report.records, report.bytes_uploaded), (50, 4 * case.views.len()));
    assert_eq!(report.bytes_downloaded, 4 * out.len());
}

#[test]
fn a_session_that_ends_early_gives_the_sum_of_the_views_so_far() {
    for budget in [80 << 10, usize::MAX] {
        let device = Device::builder().memory(budget).best().unwrap();
        for count in [0, 1, 21] {
            let case = Case::new([count, 29, 31], [33, 34, 35]);
            let job = Backprojector::new(&device, case.volume).exact(true);
            let (mut session, mut out) = (job.start([200, 29, 31]).unwrap(), case.poisoned());
            case.each_view().for_each(|(matrix, view)| session.push(matrix, view).unwrap());
            session.finish(&mut out).unwrap();
            match count {
                0 => assert!(out.iter().all(|&value| value == 0.0)),
                _ => assert!(relative_error(&out, &case.by_formula()) < 1e-4),
            }
        }
    }
}

#[test]
fn no_schedule_of_the_simulated_gpu_changes_the_result() {
    let case = Case::new([70, 23, 29], [31, 30, 29]);
    let wanted = pulled(&Backprojector::new(&Device::open("host").unwrap(), case.volume), &case);
    for (seed, budget) in [(1, usize::MAX), (2, usize::MAX), (3, 100 << 10), (4, 60 << 10)] {
        let device = Device::builder().memory(budget).open(&format!("sim:{seed}")).unwrap();
        let job = Backprojector::new(&device, case.volume);
        assert!(pulled(&job, &case) == wanted && pushed(&job, &case) == wanted, "seed {seed}");
    }
}
