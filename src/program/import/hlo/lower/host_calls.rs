//! Lowers the custom calls that XLA's CPU backend leaves to its host: LAPACK's routines, and Python's callbacks.

use super::{InstructionLowering, OpWithInputs};
use crate::error::{Quoted, Result, error, require};
use crate::program::graph::{Callback, Factorization, Op, Transposition, TriangularSolve, Unary, ValueShape};
use crate::program::import::hlo::cursor::TextCursor;

/// Reads a custom call's settings, such as `{uplo = 76 : ui8}`. A boolean is 0 or 1. There must be just those with these
/// names, since another might change the result.
fn read_settings<const COUNT: usize>(text: &str, names: [&str; COUNT]) -> Result<[u64; COUNT]> {
    let mut values = [None; COUNT];
    TextCursor::new(if text.is_empty() { "{}" } else { text }).each("{}", |cursor| {
        let name = cursor.word("a setting")?;
        let place = names.iter().position(|known| *known == name);
        let place =
            place.ok_or_else(|| error!(InvalidArgument, "the setting {} is unknown", Quoted(name)))?;
        cursor.expect("=")?;
        let number = |word: &str| word.parse().ok().or_else(|| word.parse::<bool>().ok().map(u64::from));
        values[place] = Some(cursor.parsed("a number", number)?);
        if cursor.eat(":") { cursor.word("a type").map(drop) } else { Ok(()) }
    })?;
    match values.iter().position(Option::is_none) {
        Some(place) => Err(error!(InvalidArgument, "the setting {} is missing", names[place])),
        None => Ok(values.map(Option::unwrap_or_default)),
    }
}

/// LAPACK's settings are letters. This finds the meaning of one.
fn letter<T: Copy>(code: u64, meanings: &[(char, T)]) -> Result<T> {
    let found = meanings.iter().find(|(letter, _)| u64::from(*letter) == code);
    found
        .map(|&(_, meaning)| meaning)
        .ok_or_else(|| error!(InvalidArgument, "a setting of {code} in its backend_config is not supported"))
}

fn is_lower(code: u64) -> Result<bool> {
    letter(code, &[('L', true), ('U', false)])
}

/// Where one of a routine's results comes from.
#[derive(Clone, Copy)]
enum RoutineResult {
    /// An element of the op's result.
    Element(usize),
    /// The real or the imaginary part of one.
    Part(Unary, usize),
    /// LAPACK would leave anything there.
    Unused,
}

impl InstructionLowering<'_> {
    fn settings<const COUNT: usize>(&self, names: [&str; COUNT]) -> Result<[u64; COUNT]> {
        let text = String::from_utf8_lossy(&self.instruction.fields.backend_config);
        read_settings(&text, names).map_err(|error| error.context("backend_config"))
    }

    /// `name` is such as `sgetrf`. Returns `None` if the routine is not supported.
    pub(super) fn lapack(&mut self, name: &str, shape: Option<&ValueShape>) -> Result<Option<OpWithInputs>> {
        use RoutineResult::{Element, Part, Unused};
        let Some((prefix @ ("s" | "d" | "c" | "z"), routine)) = name.split_at_checked(1) else {
            return Ok(None);
        };
        let vectors = |code, index| letter(code, &[('V', Element(index)), ('N', Unused)]);
        let eigenvalues = |index| match prefix {
            "s" | "d" => vec![Part(Unary::Real, index), Part(Unary::Imag, index)],
            _ => vec![Element(index)],
        };
        let whole = |op| Ok(Some(self.applied(op)));
        let (op, results) = match routine {
            "potrf" => {
                return whole(Op::Factorize(Factorization::Cholesky {
                    lower: is_lower(self.settings(["uplo"])?[0])?,
                }));
            }
            "getrf" => return self.settings([]).and_then(|[]| whole(Op::Factorize(Factorization::Lu))),
            "geqrf" => return self.settings([]).and_then(|[]| whole(Op::Factorize(Factorization::Qr))),
            "geqp3" => {
                return self.settings([]).and_then(|[]| whole(Op::Factorize(Factorization::PivotedQr)));
            }
            "orgqr" | "ungqr" => return self.settings([]).and_then(|[]| whole(Op::HouseholderProduct)),
            "ormqr" | "unmqr" => {
                let [left, transpose] = self.settings(["left", "transpose"])?;
                return whole(Op::HouseholderMultiply { right_side: left == 0, adjoint: transpose != 0 });
            }
            "trsm" => {
                let [side, uplo, diag, trans] = self.settings(["side", "uplo", "diag", "trans_x"])?;
                return whole(Op::TriangularSolve(TriangularSolve {
                    right_side: letter(side, &[('R', true), ('L', false)])?,
                    lower: is_lower(uplo)?,
                    unit_diagonal: letter(diag, &[('U', true), ('N', false)])?,
                    transposition: letter(
                        trans,
                        &[
                            ('N', Transposition::None),
                            ('T', Transposition::Transpose),
                            ('C', Transposition::Adjoint),
                        ],
                    )?,
                }));
            }
            "gtsv" => self
                .settings([])
                .map(|[]| (Op::TridiagonalSolve, vec![Unused, Unused, Unused, Element(0), Element(1)]))?,
            "syevd" | "heevd" => {
                let [mode, uplo] = self.settings(["mode", "uplo"])?;
                let kind = Factorization::SymmetricEigen { lower: is_lower(uplo)? };
                (Op::Factorize(kind), vec![vectors(mode, 0)?, Element(1), Element(2)])
            }
            "gesdd" | "gesvd" => {
                let [mode] = self.settings(["mode"])?;
                let are_full = letter(mode, &[('A', Some(true)), ('S', Some(false)), ('N', None)])?;
                let [left, right] = [1, 2].map(|index| are_full.map_or(Unused, |_| Element(index)));
                let kind = Factorization::Svd { full_matrices: are_full == Some(true) };
                (Op::Factorize(kind), vec![Unused, Element(0), left, right, Element(3)])
            }
            "geev" => {
                let [left, right] = self.settings(["compute_left", "compute_right"])?;
                (
                    Op::Factorize(Factorization::Eigen),
                    [eigenvalues(0), vec![vectors(left, 1)?, vectors(right, 2)?, Element(3)]].concat(),
                )
            }
            "gees" => {
                let [mode, sort] = self.settings(["mode", "sort"])?;
                letter(sort, &[('N', ())])?;
                let results = [vec![Element(0), vectors(mode, 1)?], eigenvalues(2), vec![Unused, Element(3)]];
                (Op::Factorize(Factorization::Schur), results.concat())
            }
            "gehrd" => {
                let [matrix] = self.operands()?;
                let size =
                    self.array(self.scope.shape_of(&matrix))?.dimensions().last().map(|&size| size as u64);
                let [low, high] = self.settings(["low", "high"])?;
                require!(
                    (low, Some(high)) == (1, size),
                    "it must reduce the whole matrix, but has the rows {low} to {high}"
                );
                (Op::Factorize(Factorization::Hessenberg), vec![Element(0), Element(1), Unused])
            }
            "sytrd" | "hetrd" => {
                let kind = Factorization::Tridiagonal { lower: is_lower(self.settings(["uplo"])?[0])? };
                (Op::Factorize(kind), vec![Element(0), Element(1), Element(2), Element(3), Unused])
            }
            _ => return Ok(None),
        };
        self.rearranged(op, &results, shape).map(Some)
    }

    /// The tuple of a routine's results, from those of the op that does its work. One that is not used is zeros.
    fn rearranged(
        &mut self,
        op: Op,
        results: &[RoutineResult],
        shape: Option<&ValueShape>,
    ) -> Result<OpWithInputs> {
        let shapes = match shape {
            Some(ValueShape::Tuple(shapes)) if shapes.len() == results.len() => shapes,
            _ => return Err(error!(InvalidArgument, "its shape must be a tuple of {}", results.len())),
        };
        let tuple = self.part(self.applied(op), None)?;
        let element = |index| (Op::GetTupleElement { index }, vec![tuple.clone()]);
        let values = results.iter().zip(shapes).map(|(&result, shape)| match result {
            RoutineResult::Element(index) => self.part(element(index), None),
            RoutineResult::Part(part, index) => {
                let numbers = self.part(element(index), None)?;
                self.part((Op::Unary(part), vec![numbers]), None)
            }
            RoutineResult::Unused => self.zeros(shape),
        });
        Ok((Op::Tuple, values.collect::<Result<_>>()?))
    }

    /// Returns `None` for a callback whose results the program needs, unless the client can answer.
    pub(super) fn callback(&mut self, shape: Option<&ValueShape>) -> Result<Option<OpWithInputs>> {
        let it = self.instruction;
        let tag = self.settings(["index"])?[0] as usize;
        if let Some(messages) = self.module.failures.get(&tag) {
            return Ok(Some((
                Op::Fail { messages: messages.clone() },
                Vec::from_iter(it.operands.last().cloned()),
            )));
        }
        let Some(shape) = shape.filter(|shape| shape.arrays().is_empty() || self.module.can_answer) else {
            return Ok(None);
        };
        let has_answer = !shape.arrays().is_empty();
        // Newer modules say so only in Shardy's notation, by the name of a mesh.
        let names_one_device = |sharding: &String| {
            ["<@maximal_mesh", "<@single_device"].iter().any(|mesh| sharding.contains(mesh))
        };
        let is_on_one_device =
            it.is_on_one_device || it.frontend_attribute("xla.sdy.sharding").is_some_and(names_one_device);
        let label =
            self.module.graph.source.origins.get(&it.offset).map_or(it.fields.name.as_str(), |origin| origin);
        let callback = Callback {
            label: label[..label.floor_char_boundary(256)].to_owned(),
            tag,
            from_every_device: has_answer || !is_on_one_device,
            has_answer,
        };
        if has_answer {
            return Ok(Some(self.applied(Op::Callback(callback))));
        }
        self.part(self.applied(Op::Callback(callback)), None)?;
        Ok(Some((Op::Identity, vec![self.zeros(shape)?])))
    }
}
