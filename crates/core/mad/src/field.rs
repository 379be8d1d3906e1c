//! Fields placed by bit position, so that an attribute is declared as the specification tabulates it.

/// `width` bits from bit `at`, where bit 0 is the top bit of the first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    at: usize,
    width: usize,
    /// Its place in its table, which is its bit in a query's component mask.
    index: usize,
}

impl Field {
    pub(crate) const fn nth(widths: &[usize], index: usize) -> Self {
        Self { at: total(widths.split_at(index).0), width: widths[index], index }
    }

    /// The same field where its table follows the columns `before`.
    pub(crate) const fn after(self, before: &[usize]) -> Self {
        Self { at: total(before) + self.at, index: before.len() + self.index, ..self }
    }

    pub const fn component(self) -> u64 {
        1 << self.index
    }

    pub const fn is_in(self, mask: u64) -> bool {
        mask & self.component() != 0
    }

    fn bits(self, bytes: &[u8]) -> impl Iterator<Item = u8> {
        (self.at..self.at + self.width).map(|bit| bytes[bit / 8] >> (7 - bit % 8) & 1)
    }

    /// For a field of up to 128 bits.
    pub fn get(self, bytes: &[u8]) -> u128 {
        self.bits(bytes).fold(0, |value, bit| value << 1 | u128::from(bit))
    }

    /// A value that is too wide loses its top bits.
    pub fn set(self, bytes: &mut [u8], value: impl Into<u128>) {
        let mut value = value.into();
        for bit in (self.at..self.at + self.width).rev() {
            let (byte, place) = (&mut bytes[bit / 8], 7 - bit % 8);
            *byte = *byte & !(1 << place) | (value as u8 & 1) << place;
            value >>= 1;
        }
    }

    /// A counter stops at its highest value.
    pub(crate) fn set_saturating(self, bytes: &mut [u8], count: u64) {
        self.set(bytes, count.min(u64::MAX >> (64 - self.width)));
    }

    pub(crate) fn is_equal(self, one: &[u8], other: &[u8]) -> bool {
        self.bits(one).eq(self.bits(other))
    }
}

pub(crate) const fn total(widths: &[usize]) -> usize {
    match widths {
        [] => 0,
        [first, rest @ ..] => *first + total(rest),
    }
}

/// Declares a module for each table, with a [`Field`] for each row.
macro_rules! tables {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $width:expr),* $(,)? })*) => {$(
        $(#[$doc])*
        pub mod $name {
            #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
            enum Row { $($field),* }

            pub const WIDTHS: &[usize] = &[$($width),*];
            pub const LEN: usize = $crate::field::total(WIDTHS).div_ceil(8);
            $(pub const $field: $crate::Field = $crate::Field::nth(WIDTHS, Row::$field as usize);)*
        }
    )*};
}
pub(crate) use tables;

/// The bytes of a table, with these fields set and the others zero.
macro_rules! record {
    ($table:ident { $($field:ident: $value:expr),* $(,)? }) => {{
        let mut bytes = vec![0; $table::LEN];
        $($table::$field.set(&mut bytes, $value);)*
        bytes
    }};
}
pub(crate) use record;
