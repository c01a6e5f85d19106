//! The Shepp-Logan head, as ellipsoids whose densities add.
//!
//! The plane z = 0 is the phantom of Shepp and Logan (1974), with its original densities. Each of
//! its ellipses is the equator of an ellipsoid.

/// Millimetres to the table's unit. At this size the head lies inside every view.
const SCALE: f64 = 100.0;

/// Density; the centre's x and y; the half axes; degrees about z.
const TABLE: [(f64, [f64; 2], [f64; 3], f64); 10] = [
    (2.0, [0.0, 0.0], [0.69, 0.92, 0.81], 0.0),
    (-0.98, [0.0, -0.0184], [0.6624, 0.874, 0.78], 0.0),
    (-0.02, [0.22, 0.0], [0.11, 0.31, 0.22], -18.0),
    (-0.02, [-0.22, 0.0], [0.16, 0.41, 0.28], 18.0),
    (0.01, [0.0, 0.35], [0.21, 0.25, 0.41], 0.0),
    (0.01, [0.0, 0.1], [0.046, 0.046, 0.05], 0.0),
    (0.01, [0.0, -0.1], [0.046, 0.046, 0.05], 0.0),
    (0.01, [-0.08, -0.605], [0.046, 0.023, 0.05], 0.0),
    (0.01, [0.0, -0.605], [0.023, 0.023, 0.02], 0.0),
    (0.01, [0.06, -0.605], [0.023, 0.046, 0.02], 0.0),
];

pub(super) type Vector = [f64; 3];

pub(super) fn dot(a: Vector, b: Vector) -> f64 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

#[derive(Clone, Copy, Debug)]
struct Ellipsoid {
    density: f64,
    centre: [f64; 2],
    /// Maps the ellipsoid to the unit ball.
    to_ball: [Vector; 3],
}

impl Ellipsoid {
    fn direction(&self, direction: Vector) -> Vector {
        self.to_ball.map(|row| dot(row, direction))
    }

    fn point(&self, [x, y, z]: Vector) -> Vector {
        self.direction([x - self.centre[0], y - self.centre[1], z])
    }
}

#[derive(Clone, Debug)]
pub(super) struct Head([Ellipsoid; 10]);

impl Head {
    pub fn new() -> Self {
        Self(TABLE.map(|(density, centre, axes, degrees)| {
            let (sin, cos) = degrees.to_radians().sin_cos();
            let [a, b, c] = axes.map(|n| n * SCALE);
            let to_ball = [[cos / a, sin / a, 0.0], [-sin / b, cos / b, 0.0], [0.0, 0.0, 1.0 / c]];
            Ellipsoid { density, centre: centre.map(|n| n * SCALE), to_ball }
        }))
    }

    pub fn density(&self, at: Vector) -> f64 {
        let holds = |part: &&Ellipsoid| dot(part.point(at), part.point(at)) <= 1.0;
        match holds(&&self.0[0]) {
            true => self.0.iter().filter(holds).map(|part| part.density).sum(),
            false => 0.0,
        }
    }

    /// Adds to `sums[i]` the integral over `t` of the density at `source + t (first + i step)`.
    pub fn integrate(&self, source: Vector, first: Vector, step: Vector, sums: &mut [f64]) {
        for part in &self.0 {
            let s = part.point(source);
            let d = part.direction(first);
            let e = part.direction(step);
            // Ray i meets the surface where a t² + 2 b t + c = 0.
            let c = dot(s, s) - 1.0;
            let [b0, b1] = [dot(s, d), dot(s, e)];
            let [a0, a1, a2] = [dot(d, d), dot(d, e), dot(e, e)];
            // b² - a c is a parabola in i, which is positive between its roots.
            let [q0, q1, q2] = [b0 * b0 - a0 * c, b0 * b1 - a1 * c, b1 * b1 - a2 * c];
            let middle = -q1 / q2;
            let half = (q1 * q1 - q0 * q2).max(0.0).sqrt() / q2.abs();
            let start = (middle - half).ceil() as usize;
            let end = (middle + half).ceil() as usize;
            for (i, sum) in sums.iter_mut().enumerate().take(end).skip(start) {
                let i = i as f64;
                let a = a0 + i * (2.0 * a1 + i * a2);
                let q = q0 + i * (2.0 * q1 + i * q2);
                *sum += part.density * 2.0 * q.max(0.0).sqrt() / a;
            }
        }
    }
}
