//! Views, which say where an array's elements lie in a buffer. A slice, a transpose or a broadcast makes a new view,
//! and moves no data.

use std::cmp::Reverse;
use std::ops::Range;

/// One dimension of a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Axis {
    pub len: usize,
    /// The distance between neighbours, in elements. It is 0 if one element repeats, and negative if the axis is
    /// reversed.
    pub stride: isize,
}

impl Axis {
    /// An axis that repeats one element `len` times.
    pub(crate) fn repeating(len: usize) -> Self {
        Self { len, stride: 0 }
    }

    /// An axis of `len` of this one's elements, `step` apart. If there are two or more, they must lie within this axis.
    pub(crate) fn stepping(self, len: usize, step: usize) -> Self {
        Self { len, stride: if len > 1 { self.stride * step as isize } else { 0 } }
    }
}

/// The layout of an array: the element at an index lies at `offset`, plus each coordinate times its axis's stride.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct View {
    /// The position of the first element, in elements. It means nothing if the view is empty.
    pub offset: isize,
    pub axes: Vec<Axis>,
}

impl View {
    /// The row-major view that starts at the start of the buffer.
    pub(crate) fn dense(dimensions: &[usize]) -> Self {
        let mut axes = Vec::with_capacity(dimensions.len());
        let mut stride = 1;
        for &len in dimensions.iter().rev() {
            axes.push(Axis { len, stride }.stepping(len, 1));
            stride *= len.max(1) as isize;
        }
        axes.reverse();
        Self { offset: 0, axes }
    }

    pub(crate) fn dimensions(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.len).collect()
    }

    /// The number of elements.
    #[inline]
    pub(crate) fn count(&self) -> usize {
        count(&self.axes)
    }

    /// Whether the elements lie side by side in row-major order, from the start of the buffer.
    pub(crate) fn is_dense(&self) -> bool {
        let next = |stride, axis: &Axis| {
            (axis.len == 1 || axis.stride == stride).then_some(stride * axis.len as isize)
        };
        self.count() == 0 || self.offset == 0 && self.axes.iter().rev().try_fold(1, next).is_some()
    }

    /// The view with only these axes, in this order. The other axes stay at their first index.
    pub(crate) fn picked(&self, axes: impl IntoIterator<Item = usize>) -> Self {
        Self { offset: self.offset, axes: axes.into_iter().map(|axis| self.axes[axis]).collect() }
    }

    /// Keeps `len` indices of one axis, from `start` and `step` apart.
    pub(crate) fn sliced(mut self, axis: usize, start: usize, len: usize, step: usize) -> Self {
        if len > 0 {
            self.offset += start as isize * self.axes[axis].stride;
        }
        self.axes[axis] = self.axes[axis].stepping(len, step);
        self
    }

    pub(crate) fn reversed(mut self, axis: usize) -> Self {
        let Axis { len, stride } = self.axes[axis];
        self.offset += len.saturating_sub(1) as isize * stride;
        self.axes[axis].stride = -stride;
        self
    }

    /// The same elements in the same order, with neighbouring axes merged wherever their strides allow.
    pub(crate) fn collapsed(&self) -> Self {
        let mut axes: Vec<Axis> = Vec::new();
        for &axis in self.axes.iter().filter(|axis| axis.len != 1) {
            match axes.last_mut() {
                Some(outer) if outer.stride == axis.stride * axis.len as isize => {
                    *outer = Axis { len: outer.len * axis.len, stride: axis.stride };
                }
                _ => axes.push(axis),
            }
        }
        Self { offset: self.offset, axes }
    }

    /// The same elements in the same order, under other dimensions with the same product. It is `None` if no strides
    /// can express that, so that a copy is needed.
    pub(crate) fn reshaped(&self, dimensions: &[usize]) -> Option<Self> {
        if self.count() == 0 {
            return Some(Self::dense(dimensions));
        }
        let mut rest = self.collapsed().axes;
        let mut axes = vec![Axis::repeating(1); dimensions.len()];
        for (axis, &len) in axes.iter_mut().zip(dimensions).rev().filter(|&(_, &len)| len > 1) {
            let source = rest.pop().filter(|source| source.len.is_multiple_of(len))?;
            *axis = Axis { len, stride: source.stride };
            if source.len > len {
                rest.push(source.stepping(source.len / len, len));
            }
        }
        Some(Self { offset: self.offset, axes })
    }

    /// Where the element with this row-major index lies.
    #[inline]
    pub(crate) fn position(&self, index: usize) -> isize {
        self.offset + position(&self.axes, index)
    }

    /// The stride of the last axis.
    #[inline]
    pub(super) fn step(&self) -> isize {
        self.axes.last().map_or(1, |axis| axis.stride)
    }

    /// As [`runs`], with positions in the buffer.
    #[inline(always)]
    pub(super) fn runs(&self, start: usize, count: usize, mut visit: impl FnMut(isize, Range<usize>)) {
        runs(
            &self.axes,
            start,
            count,
            #[inline(always)]
            |position, places| visit(self.offset + position, places),
        );
    }

    /// Its axes in the order of their strides, longest first. Those that repeat an element keep their places.
    pub(crate) fn memory_order(&self) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.axes.len());
        let places = Vec::from_iter((0..self.axes.len()).filter(|&axis| self.axes[axis].stride != 0));
        let mut sorted = places.clone();
        sorted.sort_by_key(|&axis| Reverse(self.axes[axis].stride.unsigned_abs()));
        for (place, axis) in places.into_iter().zip(sorted) {
            order[place] = axis;
        }
        order
    }

    /// Whether it shows some element more than once, by a stride of 0.
    pub(crate) fn repeats(&self) -> bool {
        self.axes.iter().any(|axis| axis.len > 1 && axis.stride == 0)
    }
}

/// The number of elements that some axes span.
#[inline]
pub(super) fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.len).product()
}

/// Walks through `count` elements from the row-major index `start`, in runs along the last axis. `visit` gets the
/// position of each run's first element, and the range that the run covers among the `count` elements.
#[inline(always)]
pub(super) fn runs(axes: &[Axis], start: usize, count: usize, mut visit: impl FnMut(isize, Range<usize>)) {
    if count == 0 {
        return;
    }
    let [outer @ .., middle, last] = axes else { return visit(position(axes, start), 0..count) };
    let (mut plane, mut row, mut column) = (0, 0, 0);
    if start > 0 {
        let rows_before = start / last.len;
        (plane, row, column) = (rows_before / middle.len, rows_before % middle.len, start % last.len);
    }
    let mut done = 0;
    loop {
        let origin = position(outer, plane);
        for row in row..middle.len {
            let end = count.min(done + last.len - column);
            visit(origin + row as isize * middle.stride + column as isize * last.stride, done..end);
            if end == count {
                return;
            }
            done = end;
            column = 0;
        }
        plane += 1;
        row = 0;
    }
}

/// Where the element with this row-major index lies, counted from the first.
#[inline]
pub(super) fn position(axes: &[Axis], mut index: usize) -> isize {
    let Some((first, others)) = axes.split_first() else { return 0 };
    let mut position = 0;
    for axis in others.iter().rev() {
        position += (index % axis.len) as isize * axis.stride;
        index /= axis.len;
    }
    position + index as isize * first.stride
}
