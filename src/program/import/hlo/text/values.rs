//! Reads shapes, layouts and literals from HLO text.

use crate::error::{Quoted, Result, counted, error, require};
use crate::program::graph::ValueShape;
use crate::program::import::hlo::cursor::TextCursor;
use crate::program::import::hlo::instruction::{
    HloLayout, Literal, NESTING_MAX, array_shape, dynamic_shape, too_deep, unknown_type,
};
use crate::program::spelling::suggestion;
use crate::system::heap;
use crate::tensor::{ElementType, Exact, Shape, Tensor};

/// Reads a shape, if one comes next.
pub(super) fn optional_shape(cursor: &mut TextCursor<'_>) -> Result<Option<(ValueShape, HloLayout)>> {
    (cursor.is_at("(") || cursor.is_at_word_before("[")).then(|| shape(cursor)).transpose()
}

pub(super) fn shape(cursor: &mut TextCursor<'_>) -> Result<(ValueShape, HloLayout)> {
    nested_shape(cursor, 0)
}

fn nested_shape(cursor: &mut TextCursor<'_>, depth: usize) -> Result<(ValueShape, HloLayout)> {
    if depth > NESTING_MAX {
        return Err(too_deep());
    }
    if cursor.is_at("(") {
        let elements = cursor.list("()", |cursor| Ok(nested_shape(cursor, depth + 1)?.0))?;
        return Ok((ValueShape::Tuple(elements), HloLayout::RowMajor));
    }
    let name = cursor.word("a shape")?;
    let dimensions = cursor.list("[]", |cursor| {
        if cursor.is_at("<=") || cursor.is_at("?") { Err(dynamic_shape()) } else { cursor.integer() }
    })?;
    let shape = match ElementType::ALL.into_iter().find(|element_type| element_type.name() == name) {
        Some(element_type) => array_shape(element_type, &dimensions)?,
        None if name == "token" => ValueShape::Tuple(Vec::new()),
        None => {
            return Err(unknown_type(Quoted(name))
                .followed_by(suggestion(name, ElementType::ALL.map(ElementType::name))));
        }
    };
    Ok((shape, layout(cursor)?))
}

/// Reads a layout such as `{1,0}` or `{1,0:T(8,128)}`, if one comes next. A brace with anything else after it starts a
/// computation.
fn layout(cursor: &mut TextCursor<'_>) -> Result<HloLayout> {
    let mut inside = *cursor;
    if !inside.eat("{")
        || !inside.rest().starts_with(|next: char| next.is_ascii_digit() || ":}".contains(next))
    {
        return Ok(HloLayout::RowMajor);
    }
    *cursor = inside;
    let mut order = Vec::new();
    while !cursor.is_at(":") && !cursor.is_at("}") {
        heap::check()?;
        order.push(cursor.integer()?);
        cursor.eat(",");
    }
    let mut is_tiled = false;
    if cursor.eat(":") {
        while !cursor.is_at("}") {
            // Tiles, a memory space, packing and padding at the end leave the values as they are.
            let attribute = cursor.parsed("T, S, E or L, the supported attributes of a layout", |word| {
                ["T", "S", "E", "L"].contains(&word).then_some(word)
            })?;
            is_tiled |= attribute == "T";
            while cursor.is_at("(") {
                cursor.each("()", |cursor| cursor.raw().map(drop))?;
            }
        }
    }
    cursor.expect("}")?;
    Ok(if is_tiled { HloLayout::Tiled } else { HloLayout::MinorToMajor(order) })
}

/// Reads a constant's value, which must fit its shape.
pub(super) fn literal(cursor: &mut TextCursor<'_>, shape: &ValueShape) -> Result<Literal> {
    match shape {
        ValueShape::Array(shape) => {
            // The bytes are not allocated ahead, because a short text could claim a huge shape.
            let mut bytes = Vec::new();
            elements(cursor, shape, 0, &mut bytes)?;
            heap::expect(bytes.len())?;
            Tensor::from_bytes(shape.clone(), &bytes).map(Literal::Array)
        }
        ValueShape::Tuple(shapes) => {
            let mut rest = shapes.iter();
            let misfit = || error!(InvalidArgument, "the values do not fit {shape}");
            let elements = cursor.list("()", |cursor| literal(cursor, rest.next().ok_or_else(misfit)?))?;
            if rest.len() == 0 { Ok(Literal::Tuple(elements)) } else { Err(misfit()) }
        }
    }
}

/// Reads nested lists for the dimensions from `dimension` on, and appends their elements to `bytes`.
fn elements(cursor: &mut TextCursor<'_>, shape: &Shape, dimension: usize, bytes: &mut Vec<u8>) -> Result<()> {
    require!(
        !cursor.is_at("{...") && !cursor.is_at("..."),
        "the text leaves out this constant's values; export the module as a .pb file, which has them: \
         lowered.compiler_ir(\"hlo\").as_serialized_hlo_module_proto(), or \
         compiled.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto()"
    );
    let Some(&size) = shape.dimensions().get(dimension) else {
        return element(cursor, shape.element_type(), bytes);
    };
    let mut count = 0;
    cursor.each("{}", |cursor| {
        count += 1;
        elements(cursor, shape, dimension + 1, bytes)
    })?;
    require!(count == size, "dimension {dimension} of {shape} is given {}", counted(count, "value"));
    Ok(())
}

fn element(cursor: &mut TextCursor<'_>, element_type: ElementType, bytes: &mut Vec<u8>) -> Result<()> {
    let value = if element_type.is_complex() {
        match *cursor.list("()", |cursor| real(cursor, element_type))? {
            [real, imaginary] => Exact::Complex(real, imaginary),
            _ => return Err(error!(InvalidArgument, "a complex number is written (real, imaginary)")),
        }
    } else if element_type.widened().is_float() {
        Exact::Real(real(cursor, element_type)?)
    } else {
        cursor.parsed("an integer within the range of the type", |word| integer(word, element_type))?
    };
    let start = bytes.len();
    bytes.resize(start + element_type.size(), 0);
    value.write(element_type, &mut bytes[start..]);
    Ok(())
}

/// Reads a float, or one part of a complex number.
fn real(cursor: &mut TextCursor<'_>, element_type: ElementType) -> Result<f64> {
    let word = cursor.peek_word();
    // `inf` and `nan` have no digit. Digits that are too large for `f64` also parse as infinity.
    let is_written_finite = word.bytes().any(|byte| byte.is_ascii_digit());
    if is_written_finite && word.parse().is_ok_and(|value| !is_in_range(value, element_type)) {
        return Err(error!(InvalidArgument, "{} is out of range for {element_type}", Quoted(word)));
    }
    let value: f64 = cursor.parsed("a number", |word| word.parse().ok())?;
    // Skips the payload of a NaN, such as in `nan(0x1)`.
    if value.is_nan() && cursor.is_at("(") {
        cursor.raw()?;
    }
    Ok(value)
}

/// Whether XLA accepts a number for a type. A real float must round to a finite value. A part of a complex number must
/// not exceed the largest finite value, even if it would round down to that.
fn is_in_range(value: f64, element_type: ElementType) -> bool {
    /// The largest `f32` as XLA prints it, which is a little above its exact value.
    const PRINTED_F32_MAX: f64 = 3.402_823_47e38;
    match element_type {
        ElementType::C64 => value.abs() <= PRINTED_F32_MAX,
        ElementType::C128 => value.is_finite(),
        _ => {
            let mut bytes = [0; 8];
            let bytes = &mut bytes[..element_type.size()];
            Exact::Real(value).write(element_type, bytes);
            matches!(Exact::read(element_type, bytes), Exact::Real(rounded) if rounded.is_finite())
        }
    }
}

/// Parses an integer or a boolean, if it fits the type: it must survive being converted to the type and back.
fn integer(word: &str, element_type: ElementType) -> Option<Exact> {
    let value: i128 = word.parse().ok().or_else(|| word.parse::<bool>().ok().map(i128::from))?;
    let exact = Exact::Unsigned(value as u64);
    let mut bytes = [0; 8];
    let bytes = &mut bytes[..element_type.size()];
    exact.write(element_type, bytes);
    let fits = match Exact::read(element_type, bytes) {
        Exact::Signed(kept) => value == kept.into(),
        kept => u64::try_from(value).is_ok_and(|value| kept == Exact::Unsigned(value)),
    };
    fits.then_some(exact)
}
