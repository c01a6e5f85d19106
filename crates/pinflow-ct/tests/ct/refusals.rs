//! Bad input gets an error that names it, and costs nothing that was already taken.

use pinflow::{Device, View};
use pinflow_ct::{Backprojector, Matrix, Volume};

use crate::support::{Case, assert_fails, device, relative_error};

#[test]
fn matrices_that_cannot_be_used_are_named() {
    let case = Case::new([5, 6, 7], [8, 8, 8]);
    let (job, mut out) = (Backprojector::new(&device(), case.volume), case.poisoned());
    assert_fails(job.run(case.stack(), &case.matrices[..4], &mut out), "5 views of 7 x 6, but 4");
    let [u, v, w] = case.matrices[0].rows();
    for (rows, words) in [
        ([u, [0.0, 0.0, f64::NAN, 0.0], w], "view 3 is not finite: row 1, column 2 is NaN"),
        ([u, v, [f64::INFINITY; 4]], "view 3 is not finite"),
        ([u, v, [1.0, 0.0, 0.0, 50.0]], "reaches the source of view 3"),
        ([[0.0; 4]; 3], "reaches the source of view 3"),
        ([u, v, [0.0, 0.0, 0.0, 1e-30]], "out of float32's range"),
        ([[1e300; 4], v, w], "out of float32's range"),
    ] {
        let mut matrices = case.matrices.clone();
        matrices[3] = Matrix::from_rows(rows);
        assert_fails(job.run(case.stack(), &matrices, &mut out), words);
    }
    assert!(out.iter().all(|value| value.is_nan()));
}

#[test]
fn wrong_shapes_and_tiny_budgets_are_refused() {
    let case = Case::new([5, 60, 70], [8, 8, 8]);
    let (job, mut out) = (Backprojector::new(&device(), case.volume), case.poisoned());
    assert_fails(job.run(&case.views, &case.matrices, &mut out), "views x rows x columns");
    assert_fails(job.run(case.stack(), &case.matrices, &mut out[1..]), "the output is");
    assert_fails(job.start([0, 6, 7]), "not 0 of 7 x 6");
    assert_fails(job.start([1, 6, usize::MAX]), "1 to 32768 rows and columns");
    assert_fails(Volume::rabbitct(0), "1 to 32768 voxels");
    assert_fails(Volume::new([1; 3], f64::NAN), "must be positive");
    let small = Device::builder().memory(40 << 10).best().unwrap();
    assert_fails(Backprojector::new(&small, case.volume).start(case.shape), "Raise the budget");
}

#[test]
fn a_refused_push_or_output_leaves_the_session_as_it_was() {
    let case = Case::new([20, 6, 7], [8, 8, 8]);
    let job = Backprojector::new(&device(), case.volume).exact(true);
    let (mut session, mut out) = (job.start(case.shape).unwrap(), case.poisoned());
    for (matrix, view) in case.each_view() {
        assert_fails(session.push(matrix, &view[1..]), "not 6 rows of 7");
        assert_fails(session.push(matrix, View::new(view).shaped(&[7, 6]).unwrap()), "not 6 rows");
        assert_fails(session.push(&Matrix::from_column_major([f64::NAN; 12]), view), "not finite");
        session.push(matrix, view).unwrap();
    }
    assert_fails(session.push(&case.matrices[0], [0f32; 42]), "only 20 views");
    assert_fails(session.finish(&mut out[1..]), "the output is 511");
    std::thread::scope(|scope| scope.spawn(|| session.finish(&mut out)).join().unwrap()).unwrap();
    assert_fails(session.finish(&mut out), "already been finished");
    assert!(relative_error(&out, &case.by_formula()) < 1e-4);
}
