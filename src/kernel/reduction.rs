//! The ways to combine the values of a group.

use std::fmt;

/// How a collective combines its ranks' values: as the left fold in rank order, `((x0 + x1) + x2) + ...`.
///
/// `f16` and `bf16` accumulate in `f32` and round once. Every NaN result has the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Addition. Integers wrap; on booleans it is or.
    Sum,
    /// Multiplication. Integers wrap; on booleans it is and.
    Product,
    /// The least value. NaN wins, and -0 is below +0; on booleans it is and. Not for complex numbers.
    Min,
    /// The greatest value. NaN wins, and +0 is above -0; on booleans it is or. Not for complex numbers.
    Max,
    /// Bitwise and, for integers and booleans.
    And,
    /// Bitwise or, for integers and booleans.
    Or,
    /// Bitwise exclusive or, for integers and booleans.
    Xor,
    /// The sum, divided once by the number of ranks. Not for integers or booleans.
    Mean,
}

impl Reduction {
    #[cfg(test)]
    pub(crate) const ALL: [Self; 8] =
        [Self::Sum, Self::Product, Self::Min, Self::Max, Self::And, Self::Or, Self::Xor, Self::Mean];
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
