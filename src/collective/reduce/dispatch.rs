//! Picks one of the compiled copies of a generic loop: by element type, and by the CPU's instruction set.
//!
//! The compiler optimises and vectorises every copy on its own, which is a large part of this crate's build time. So
//! element types share a copy wherever they give the same bits.

/// Runs `work` with the widest vector instructions that this CPU has.
///
/// On x86-64 this compiles `work` twice, with and without AVX2. Only inlined code gets the wider instructions, so the
/// closure and what it calls must be `#[inline(always)]`.
#[inline(always)]
pub(crate) fn vectorized(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = pulp::x86::V3::try_new() {
        return with_avx2(avx2, work);
    }
    work();
}

/// Like [`vectorized`], for work that is too much code to compile twice. An x86-64 without AVX2 runs `plain` instead.
#[cfg(feature = "program")]
#[inline(always)]
pub(crate) fn vectorized_or<O>(output: O, work: impl FnOnce(O), plain: impl FnOnce(O)) {
    #[cfg(target_arch = "x86_64")]
    match pulp::x86::V3::try_new() {
        Some(avx2) => with_avx2(
            avx2,
            #[inline(always)]
            || work(output),
        ),
        None => plain(output),
    }
    #[cfg(not(target_arch = "x86_64"))]
    (work(output), drop(plain));
}

/// Runs `work`, compiled with AVX2. Use this, and never `V3::vectorize` itself.
///
/// The bound makes the closure an `FnOnce`. Without it the compiler infers an `FnMut`, and calls that through a shim
/// which is not inlined. The loop is then silently compiled without AVX2.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn with_avx2(avx2: pulp::x86::V3, work: impl FnOnce()) {
    avx2.vectorize(work);
}

/// `instantiate!(family element_type, T => function::<T>, FunctionPointer)` gives `Some` of the function, with `T` as
/// the Rust type that stores `element_type`. It gives `None` if the element type is not in the family.
///
/// | Family | Element types |
/// | --- | --- |
/// | `integer` | The integers |
/// | `unsigned` | The integers, each as the unsigned type of its size |
/// | `bitwise` | `unsigned`, and booleans as `u8` |
/// | `real` | `f32` and `f64` |
/// | `half` | `f16` and `bf16` |
/// | `complex` | `c64` and `c128` |
/// | `wide_ordered` | `integer` and `real` |
/// | `ordered` | `wide_ordered` and `half` |
/// | `wide_wrapping` | `unsigned`, `real` and `complex`: for ops such as addition, to which a sign makes no difference |
/// | `wrapping` | `wide_wrapping` and `half` |
/// | `[F32 => f32, ...]` | The listed variants of `ElementType`, each with its Rust type |
macro_rules! instantiate {
    (integer $($rest:tt)*) => {
        instantiate!([S8 => i8, S16 => i16, S32 => i32, S64 => i64, U8 => u8, U16 => u16, U32 => u32, U64 => u64]
            $($rest)*)
    };
    (unsigned $($rest:tt)*) => {
        instantiate!([S8 | U8 => u8, S16 | U16 => u16, S32 | U32 => u32, S64 | U64 => u64] $($rest)*)
    };
    (bitwise $($rest:tt)*) => {
        instantiate!([Pred | S8 | U8 => u8, S16 | U16 => u16, S32 | U32 => u32, S64 | U64 => u64] $($rest)*)
    };
    (real $($rest:tt)*) => { instantiate!([F32 => f32, F64 => f64] $($rest)*) };
    (half $($rest:tt)*) => { instantiate!([F16 => half::f16, Bf16 => half::bf16] $($rest)*) };
    (complex $($rest:tt)*) => {
        instantiate!([C64 => num_complex::Complex32, C128 => num_complex::Complex64] $($rest)*)
    };
    (wide_ordered $($rest:tt)*) => { instantiate!(integer $($rest)*).or(instantiate!(real $($rest)*)) };
    (ordered $($rest:tt)*) => { instantiate!(wide_ordered $($rest)*).or(instantiate!(half $($rest)*)) };
    (wide_wrapping $($rest:tt)*) => {
        instantiate!(unsigned $($rest)*).or(instantiate!(real $($rest)*)).or(instantiate!(complex $($rest)*))
    };
    (wrapping $($rest:tt)*) => { instantiate!(wide_wrapping $($rest)*).or(instantiate!(half $($rest)*)) };
    ([$($($variant:ident)|+ => $stored:ty),*] $element_type:expr, $alias:ident => $function:expr, $pointer:ty) => {
        match $element_type {
            $($($crate::tensor::ElementType::$variant)|+ => {
                type $alias = $stored;
                Some($function as $pointer)
            })*
            _ => None,
        }
    };
}

pub(crate) use instantiate;
