//! Macros that yield both a declaration and its entry in the layout test, so that nothing can be
//! declared without being checked.

/// The type of a nullable C function pointer.
macro_rules! c_fn {
    (($($argument:ty),*) $(-> $result:ty)?) => {
        Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>
    };
}

/// Declares the modules, each of which uses `structures!` and `constants!` once.
macro_rules! modules {
    ($($module:ident),*) => {
        $(mod $module; pub use $module::*;)*

        #[cfg(test)]
        const STRUCTURES: &[&[layout::Structure]] = &[$($module::STRUCTURES),*];
        #[cfg(test)]
        const CONSTANTS: &[&[layout::Constant]] = &[$($module::CONSTANTS),*];
    };
}

/// Declares structures and unions. `= "..."` gives the C spelling of a type or a field where it
/// is not the Rust one.
macro_rules! structures {
    ($(
        $(#[$meta:meta])*
        $kind:ident $name:ident $(= $c_type:literal)? {
            $($(#[$field_meta:meta])* $field:ident: $type:ty $(= $c_field:literal)?,)*
        }
    )*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name {
                $($(#[$field_meta])* pub $field: $type,)*
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: the fields are integers, raw pointers and optional function
                    // pointers, for all of which zero is valid.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(crate) const STRUCTURES: &[crate::layout::Structure] = &[$(crate::layout::Structure {
            name: stringify!($name),
            c_type: [$($c_type,)? concat!(stringify!($kind), " ", stringify!($name))][0],
            size: size_of::<$name>(),
            align: align_of::<$name>(),
            fields: &[$(crate::layout::Field {
                name: [$($c_field,)? stringify!($field)][0],
                offset: std::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
            }),*],
        }),*];
    };
}

/// Declares constants, in groups that share a type.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(crate) const CONSTANTS: &[crate::layout::Constant] =
            &[$($(crate::layout::Constant { name: stringify!($name), value: $name as i128 },)*)*];
    };
}
