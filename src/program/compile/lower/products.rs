//! Lowers dots and convolutions to batches of matrix products. A convolution is a dot over a view of sliding windows.

use super::windows::{paddings, slide};
use super::{Emitter, filled, inverse, other_dimensions};
use crate::error::{Result, error, listed, require};
use crate::program::compile::body::Array;
use crate::program::compile::compute::Compute;
use crate::program::graph::{Binary, Comparison, Convolution, Dot, RaggedDot, WindowDimension};
use crate::program::kernel::elementwise::Operation;
use crate::program::kernel::product::Product;
use crate::program::kernel::{Axis, View};
use crate::tensor::{ElementType, Shape};

/// The type of a product's result, and the type in which it is computed, which is wide enough for the operands too.
fn types(left: &Array, right: &Array, result: Option<ElementType>) -> Result<(ElementType, ElementType)> {
    require!(
        result.is_some() || left.element_type() == right.element_type(),
        "the inputs are {} and {}, so the type of the result must be given",
        left.shape,
        right.shape
    );
    let result = result.unwrap_or(left.element_type());
    let widened = [left.element_type(), right.element_type(), result]
        .map(|it| if it == ElementType::Pred { ElementType::S32 } else { it.widened() });
    let widest = widened.into_iter().max_by_key(|it| (it.is_complex(), it.is_float(), it.size()));
    Ok((result, widest.unwrap_or(result)))
}

impl Emitter {
    /// Multiplies `[batch.., rows.., depth..]` by `[batch.., depth.., columns..]`, and gives `[batch.., rows..,
    /// columns..]`. `batch` and `depth` are numbers of dimensions.
    fn product(&mut self, left: &Array, right: &Array, batch: usize, depth: usize) -> Result<Array> {
        let element_type = left.element_type();
        let sizes =
            [&left.dimensions()[..left.rank() - depth], &right.dimensions()[batch + depth..]].concat();
        if left.view.count() == 0 || right.view.count() == 0 {
            return filled(&self.integer(element_type, 0)?, &sizes);
        }
        let plan = |right: &Array| Product::new(element_type, &left.view, &right.view, batch, depth);
        let right = if plan(right).is_some() { right.clone() } else { self.copy(right) };
        let product =
            plan(&right).ok_or_else(|| error!(Internal, "there is no product of {element_type}"))?;
        // A depthwise convolution, or a batch of short dots, has no matrix worth the name.
        let (rows, terms, columns) = product.size();
        let is_batch_innermost = product.left.batch.axes.last().is_some_and(|axis| axis.stride == 1);
        let is_short_dots =
            rows == 1 && product.sums_in_order() && terms > 1 && product.left.batch.count() > 1;
        if columns == 1
            && !product.is_swapped
            && element_type.is_float()
            && (is_batch_innermost || is_short_dots)
        {
            let sums = self.sums_of_products(left, &right, batch, depth, is_batch_innermost)?;
            return self.reshape(&sums, &sizes);
        }
        Ok(self.step(
            Compute::Product(Box::new(product)),
            vec![left.clone(), right],
            &Shape::new(element_type, &sizes)?,
        ))
    }

    /// A [`product`](Self::product) with one column, as a multiplication that is fused into a sum. It gives `[batch..,
    /// rows..]`.
    fn sums_of_products(
        &mut self,
        left: &Array,
        right: &Array,
        batch: usize,
        depth: usize,
        is_batch_innermost: bool,
    ) -> Result<Array> {
        let kept = left.rank() - depth;
        let factors = right.viewed(right.view.picked(0..batch + depth))?;
        let factors =
            factors.broadcast(left.dimensions(), &Vec::from_iter((0..batch).chain(kept..left.rank())))?;
        let (order, kept_places) = if is_batch_innermost {
            (Vec::from_iter((kept..left.rank()).chain(batch..kept).chain(0..batch)), depth..left.rank())
        } else {
            (Vec::from_iter(0..left.rank()), 0..kept)
        };
        let operation = Operation::Binary(Binary::Multiply);
        let (kernel, _) = operation.kernel(left.element_type()).expect("floats can be multiplied");
        let zero = self.integer(left.element_type(), 0)?;
        let inputs = vec![left.transpose(&order)?, factors.transpose(&order)?];
        let shape = inputs[0].shape.clone();
        let products = self.apply_in_order(operation, kernel, inputs, &shape)?;
        let sums = self.reduce_with(Binary::Add, &products, &zero, &Vec::from_iter(kept_places.clone()))?;
        sums.transpose(&inverse(&order[kept_places]))
    }

    /// Gives each group a copy of the left operand that is 0 outside the group, and then takes a plain dot. XLA's CPU
    /// backend does the same.
    pub(in crate::program::compile) fn ragged_dot(
        &mut self,
        inputs: [&Array; 3],
        settings: &RaggedDot,
    ) -> Result<Array> {
        let [left, right, sizes] = inputs;
        let &RaggedDot { ref dot, ragged_dimension: ragged, group_dimension } = settings;
        let (batch, contracting) = (&dot.left_batch_dimensions, &dot.left_contracting_dimensions);
        let rows = other_dimensions(
            "the left batch and contracting dimensions",
            &[&batch[..], contracting].concat(),
            left.rank(),
        )?;
        super::infer::size_of(&left.shape, ragged)?;
        require!(
            rows.contains(&ragged) == group_dimension.is_some(),
            "the right input has a dimension of groups just if the ragged one is neither a batch nor a contracting dimension"
        );
        // The sizes may differ along the batch, and along the earlier dimensions of the ragged one's kind.
        let peers = if contracting.contains(&ragged) { contracting } else { &rows };
        let leading = Vec::from_iter(batch.iter().chain(peers).copied().take_while(|&it| it != ragged));
        let leading = if sizes.rank() == 1 { &[][..] } else { &leading };
        require!(
            sizes.element_type().is_integer()
                && sizes.rank() == leading.len() + 1
                && leading.iter().zip(sizes.dimensions()).all(|(&it, &len)| left.dimensions()[it] == len),
            "the group sizes are {}, but must be integers, in a list or with one for each index of [{}] before it",
            sizes.shape,
            listed(leading.iter().map(|&it| left.dimensions()[it]))
        );

        let group_count = sizes.dimensions()[leading.len()];
        let grouped = [&[group_count], left.dimensions()].concat();
        let sizes = self.convert(sizes, ElementType::S64)?;
        let ends = self.cumulate(Binary::Add, &sizes, leading.len(), false)?;
        let starts = self.binary(Binary::Subtract, &ends, &sizes)?;
        let places = Vec::from_iter(leading.iter().map(|it| it + 1).chain([0]));
        let indices = self.iota(&Shape::new(ElementType::S64, &grouped)?, ragged + 1)?;
        let has_begun = self.compare(Comparison::Le, &starts.broadcast(&grouped, &places)?, &indices)?;
        let goes_on = self.compare(Comparison::Lt, &indices, &ends.broadcast(&grouped, &places)?)?;
        let is_member = self.binary(Binary::And, &has_begun, &goes_on)?;
        if batch.contains(&ragged) {
            // A batch is multiplied index by index anyway, so the groups make no difference.
            return self.dot(left, right, dot, None);
        }
        let zero = self.integer(left.element_type(), 0)?;
        let copies = left.broadcast(&grouped, &Vec::from_iter(1..grouped.len()))?;
        let masked = self.select(&is_member, &copies, &zero)?;

        let mut dot = dot.clone();
        dot.left_batch_dimensions
            .iter_mut()
            .chain(&mut dot.left_contracting_dimensions)
            .for_each(|it| *it += 1);
        if let Some(group_dimension) = group_dimension {
            dot.left_contracting_dimensions.insert(0, 0);
            dot.right_contracting_dimensions.insert(0, group_dimension);
            return self.dot(&masked, right, &dot, None);
        }
        // The groups are now the first of the rows, and belong before the batch.
        let product = self.dot(&masked, right, &dot, None)?;
        let mut order = Vec::from_iter(0..product.rank());
        order[..=batch.len()].rotate_right(1);
        product.transpose(&order)
    }

    /// `minor` is the dimension of the result that a later transpose puts last, if there is one. The result is laid out
    /// to suit it, so that the transpose costs less.
    pub(in crate::program::compile) fn dot(
        &mut self,
        left: &Array,
        right: &Array,
        dot: &Dot,
        minor: Option<usize>,
    ) -> Result<Array> {
        let (result, wide) = types(left, right, dot.element_type)?;
        let lefts = [&dot.left_batch_dimensions[..], &dot.left_contracting_dimensions];
        let rights = [&dot.right_batch_dimensions[..], &dot.right_contracting_dimensions];
        let rows =
            other_dimensions("the left batch and contracting dimensions", &lefts.concat(), left.rank())?;
        let columns =
            other_dimensions("the right batch and contracting dimensions", &rights.concat(), right.rank())?;
        for (role, (ours, theirs)) in ["batch", "contracting"].into_iter().zip(lefts.into_iter().zip(rights))
        {
            require!(
                ours.iter()
                    .map(|&it| left.dimensions()[it])
                    .eq(theirs.iter().map(|&it| right.dimensions()[it])),
                "the {role} dimensions [{}] of {} do not match [{}] of {}",
                listed(ours),
                left.shape,
                listed(theirs),
                right.shape
            );
        }
        let batch = lefts[0].len();
        let depth = lefts[1].len();
        // The dimensions of the result that come from the left operand, and the number of all its dimensions.
        let row_places = batch..batch + rows.len();
        let end = row_places.end + columns.len();
        let mut sides =
            [(self.convert(left, wide)?, lefts, rows), (self.convert(right, wide)?, rights, columns)];
        let mut order = Vec::from_iter(0..end);
        // Multiplying the operands the other way round puts the rows last in memory.
        if minor.is_some_and(|minor| row_places.contains(&minor)) {
            sides.reverse();
            order[batch..].rotate_left(end - row_places.end);
        }
        let [(left, lefts, rows), (right, rights, columns)] = sides;
        let left = left.transpose(&[lefts[0], &rows, lefts[1]].concat())?;
        let right = right.transpose(&[rights[0], rights[1], &columns].concat())?;
        let product = self.product(&left, &right, batch, depth)?;
        self.convert(&product, result)?.transpose(&order)
    }

    pub(in crate::program::compile) fn convolution(
        &mut self,
        input: &Array,
        kernel: &Array,
        settings: &Convolution,
    ) -> Result<Array> {
        let Convolution { window, feature_group_count: by_feature, batch_group_count: by_batch, .. } =
            settings;
        let (result, wide) = types(input, kernel, settings.element_type)?;
        let rank = window.len() + 2;
        // The permutation to `[batch, spatial.., features]`. With the features last, a window's elements lie in long
        // runs.
        let order = |what: &str, dimensions: &[usize], array_rank: usize| {
            let mut order = if dimensions.is_empty() { Vec::from_iter(0..rank) } else { dimensions.to_vec() };
            require!(
                array_rank == rank && order.len() == rank && other_dimensions(what, &order, rank).is_ok(),
                "the window has {} dimensions, so the {what} must have {rank}, each with one role",
                rank - 2
            );
            order[1..].rotate_left(1);
            Ok(order)
        };
        let output_order = order("result", &settings.output_dimensions, rank)?;
        let image = self.convert(input, wide)?.transpose(&order(
            "input",
            &settings.input_dimensions,
            input.rank(),
        )?)?;
        let filters = self.convert(kernel, wide)?.transpose(&order(
            "kernel",
            &settings.kernel_dimensions,
            kernel.rank(),
        )?)?;
        let batch = image.dimensions()[0];
        let features = image.dimensions()[rank - 1];
        let outputs = filters.dimensions()[0];
        // The number of input features that each filter reads.
        let depth = filters.dimensions()[rank - 1];
        let groups = *by_feature.max(by_batch);
        require!(
            *by_feature.min(by_batch) == 1,
            "one of the two group counts must be 1, and neither may be 0"
        );
        require!(
            depth.checked_mul(*by_feature) == Some(features)
                && batch.is_multiple_of(*by_batch)
                && outputs.is_multiple_of(groups),
            "the input {} and the kernel {} do not fit {by_feature} feature groups and {by_batch} batch groups",
            input.shape,
            kernel.shape
        );
        require!(
            window.iter().map(|it| it.size).eq(filters.dimensions()[1..rank - 1].iter().copied()),
            "the window is [{}], which is not the size of the kernel {}",
            listed(window.iter().map(|it| it.size)),
            kernel.shape
        );

        // The left operand is a view of the padded image, as `[group, batch, window positions.., within a window..,
        // features]`.
        let window = [&[WindowDimension::new(1)], &window[..], &[WindowDimension::new(1)]].concat();
        let zero = self.integer(wide, 0)?;
        let padded = self.pad(&image, &zero, &paddings(&window)?)?;
        let windows = slide(&self.dense(&padded), &window)?;
        let within = &windows.view.axes[1..rank - 1];
        let across = &windows.view.axes[rank..];
        let [images, places @ .., channels] = across else {
            unreachable!("an image has a batch and features")
        };
        let images = Axis { len: batch / by_batch, ..*images };
        let channels = Axis { len: depth, ..*channels };
        let cut = if *by_batch > 1 { images } else { channels };
        let axes = [&[cut.stepping(groups, cut.len), images], places, within, &[channels]].concat();
        let patches = windows.viewed(View { offset: 0, axes })?;

        // The right operand is a view of the filters as `[group, within a window.., features, outputs of the group]`.
        let reversed: Vec<usize> = (0..rank).filter(|&axis| window[axis].reversed).collect();
        let mut view = filters.reverse(&reversed)?.view;
        let in_group = Axis { len: outputs / groups, ..view.axes[0] };
        view.axes[0] = in_group.stepping(groups, in_group.len);
        view.axes.push(in_group);

        // The groups of the product then move next to their outputs, and merge with them.
        let product = self.product(&patches, &filters.viewed(view)?, 1, rank - 1)?;
        let grouped =
            self.convert(&product, result)?.transpose(&Vec::from_iter((1..rank).chain([0, rank])))?;
        let sizes = [&grouped.dimensions()[..rank - 1], &[outputs]].concat();
        self.reshape(&grouped, &sizes)?.transpose(&inverse(&output_order))
    }
}
