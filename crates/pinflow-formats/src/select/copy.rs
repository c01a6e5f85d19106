//! Copying a box of elements between buffers that have any strides.

/// The runs that are copied together. Their cache lines on both sides fit the first-level cache.
const BLOCK: usize = 1024;

/// An axis of the box, and the bytes from one of its positions to the next in each buffer.
#[derive(Clone, Copy)]
pub(super) struct Stride {
    pub len: usize,
    pub from: isize,
    pub to: isize,
}

/// Copies elements of `size` bytes. The first lies at `from[first]`, and goes to the start of `to`.
pub(super) fn copy_box(
    mut axes: Vec<Stride>,
    size: usize,
    from: &[u8],
    first: usize,
    to: &mut [u8],
) {
    axes.retain(|axis| axis.len > 1);
    axes.sort_by_key(|axis| -axis.to);
    let mut run = size;
    while let Some(axis) = axes.pop_if(|axis| axis.from == run as isize && axis.to == axis.from) {
        run *= axis.len;
    }
    let mut copy = Copy { from, to, run };
    copy.blocks(&mut axes, first as isize, 0);
}

struct Copy<'a> {
    from: &'a [u8],
    to: &'a mut [u8],
    /// The bytes that lie together in both buffers.
    run: usize,
}

impl Copy<'_> {
    /// Halves the longest axis until the box is one block.
    fn blocks(&mut self, axes: &mut [Stride], from: isize, to: isize) {
        let Some(longest) = (0..axes.len()).max_by_key(|&axis| axes[axis].len) else {
            return self.lines(&[], Stride { len: 1, from: 0, to: 0 }, from, to);
        };
        let axis = axes[longest];
        if axes.iter().map(|axis| axis.len).product::<usize>() <= BLOCK {
            axes[longest].len = 1;
            self.lines(axes, axis, from, to);
        } else {
            let half = axis.len / 2;
            axes[longest].len = half;
            self.blocks(axes, from, to);
            axes[longest].len = axis.len - half;
            self.blocks(axes, from + half as isize * axis.from, to + half as isize * axis.to);
        }
        axes[longest] = axis;
    }

    /// Copies a line along `inner` for each position along `outer`.
    fn lines(&mut self, outer: &[Stride], inner: Stride, from: isize, to: isize) {
        if let [axis, rest @ ..] = outer {
            for at in 0..axis.len as isize {
                self.lines(rest, inner, from + at * axis.from, to + at * axis.to);
            }
            return;
        }
        // A constant length turns each copy into one load and one store.
        match self.run {
            1 => self.line(1, inner, from, to),
            2 => self.line(2, inner, from, to),
            4 => self.line(4, inner, from, to),
            8 => self.line(8, inner, from, to),
            run => self.line(run, inner, from, to),
        }
    }

    #[inline(always)]
    fn line(&mut self, run: usize, axis: Stride, from: isize, to: isize) {
        for at in 0..axis.len as isize {
            let from = (from + at * axis.from) as usize;
            let to = (to + at * axis.to) as usize;
            self.to[to..to + run].copy_from_slice(&self.from[from..from + run]);
        }
    }
}
