//! Fields placed by bit position, so that a message is declared as the specification tabulates it.

use std::fmt;
use std::ops::Deref;

use super::Error;
use crate::{Gid, Mtu, Psn, Qpn};

/// A value that occupies `width` bits from bit `at`. Bit 0 is the top bit of the first byte.
pub(super) trait Field: Sized {
    fn read(bytes: &[u8], at: usize, width: usize) -> Self;
    /// The bits must still be zero. A value that is too wide loses its top bits.
    fn write(&self, bytes: &mut [u8], at: usize, width: usize);
}

impl Field for u64 {
    fn read(bytes: &[u8], at: usize, width: usize) -> Self {
        let end = at + width;
        let window = &bytes[at / 8..end.div_ceil(8)];
        let value = window.iter().fold(0, |value, &byte| value << 8 | Self::from(byte));
        (value >> (end.next_multiple_of(8) - end)) & (Self::MAX >> (64 - width))
    }

    fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
        let end = at + width;
        let value = (self & (Self::MAX >> (64 - width))) << (end.next_multiple_of(8) - end);
        let window = &mut bytes[at / 8..end.div_ceil(8)];
        for (byte, bits) in window.iter_mut().rev().zip(value.to_le_bytes()) {
            *byte |= bits;
        }
    }
}

/// Makes a type a field by converting it from and to one that already is.
macro_rules! field_via {
    ($type:ty as $raw:ty, $from:expr, $into:expr) => {
        impl $crate::cm::field::Field for $type {
            fn read(bytes: &[u8], at: usize, width: usize) -> Self {
                $from(<$raw as $crate::cm::field::Field>::read(bytes, at, width))
            }

            fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
                <$raw as $crate::cm::field::Field>::write(&$into(*self), bytes, at, width);
            }
        }
    };
}
pub(super) use field_via;

field_via!(u32 as u64, |raw| raw as u32, u64::from);
field_via!(u16 as u64, |raw| raw as u16, u64::from);
field_via!(u8 as u64, |raw| raw as u8, u64::from);
field_via!(bool as u64, |raw| raw != 0, u64::from);
field_via!(Qpn as u32, Qpn::new, Qpn::get);
field_via!(Psn as u32, Psn::new, Psn::get);
field_via!(Option<Mtu> as u32, Mtu::from_code, |mtu: Self| mtu.map_or(0, |mtu| mtu.code().into()));
field_via!(Gid as Padded<16>, |raw: Padded<16>| Gid(raw.0), |gid: Gid| Padded(gid.0));

/// A run of bytes with no length of its own, such as private data: the unused end is zero.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Padded<const N: usize>(pub [u8; N]);

impl<const N: usize> Padded<N> {
    pub fn new(data: &[u8]) -> Result<Self, Error> {
        let mut padded = Self::default();
        let too_long = Error::PrivateData { len: data.len(), room: N };
        padded.0.get_mut(..data.len()).ok_or(too_long)?.copy_from_slice(data);
        Ok(padded)
    }
}

impl<const N: usize> Default for Padded<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> Deref for Padded<N> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl<const N: usize> fmt::Debug for Padded<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used = self.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        write!(f, "{:02x?}", &self[..used])
    }
}

impl<const N: usize> Field for Padded<N> {
    fn read(bytes: &[u8], at: usize, width: usize) -> Self {
        let mut padded = Self::default();
        padded.0.copy_from_slice(&bytes[at / 8..][..width / 8]);
        padded
    }

    fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
        bytes[at / 8..][..width / 8].copy_from_slice(self);
    }
}

/// Declares a struct whose fields each lie at `[byte, bit, width in bits]`.
macro_rules! layout {
    ($(#[$doc:meta])* $name:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ty = [$byte:expr, $bit:expr, $width:expr],)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl Field for $name {
            fn read(bytes: &[u8], at: usize, _width: usize) -> Self {
                Self { $($field: Field::read(bytes, at + $byte * 8 + $bit, $width),)* }
            }

            fn write(&self, bytes: &mut [u8], at: usize, _width: usize) {
                $(self.$field.write(bytes, at + $byte * 8 + $bit, $width);)*
            }
        }
    };
}
pub(super) use layout;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wide_value_spares_its_neighbours() {
        let mut bytes = [0; 4];
        u32::MAX.write(&mut bytes, 6, 20);
        assert_eq!(bytes, [0x03, 0xff, 0xff, 0xc0]);
        assert_eq!(u32::read(&[0xff; 4], 6, 20), 0xf_ffff);
    }

    #[test]
    fn private_data_is_padded_but_never_cut() {
        assert_eq!(Padded::<3>::new(&[7]), Ok(Padded([7, 0, 0])));
        assert_eq!(Padded::<3>::new(&[7; 4]), Err(Error::PrivateData { len: 4, room: 3 }));
    }
}
