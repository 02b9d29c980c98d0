/// Gives a type its JSON Schema, for the AsyncAPI document.
#[cfg(test)]
macro_rules! json_shape {
    ($name:ty, $generator:pat => $schema:expr) => {
        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema($generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                $schema
            }
        }
    };
}

/// Serde for a type that travels as its `Display` text and comes back through `FromStr`. One that
/// keeps that text names the method which lends it.
macro_rules! serde_as_text {
    ($name:ty) => {
        serde_as_text!($name => collect_str());
    };
    ($name:ty => $write:ident($($text:ident)?)) => {
        serde_as_text!(
            $name => $write($($text)?),
            _ => crate::asyncapi::shapes::text(stringify!($name))
        );
    };
    ($name:ty => $write:ident($($text:ident)?), $generator:pat => $schema:expr) => {
        #[cfg(test)]
        json_shape!($name, $generator => $schema);

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.$write(self$(.$text())?)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str(crate::codec::Parsed(std::marker::PhantomData))
            }
        }
    };
}

/// A set of stable words that later releases may add to; a word from one of those is kept as it came.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
            /// A word that this release does not know.
            Other(String),
        }

        impl $name {
            /// Every word of this release.
            pub const KNOWN: &[&str] = &[$($word),*];

            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$variant => $word,)*
                    Self::Other(word) => word,
                }
            }
        }

        impl From<&str> for $name {
            fn from(word: &str) -> Self {
                match word {
                    $($word => Self::$variant,)*
                    other => Self::Other(other.to_owned()),
                }
            }
        }

        impl std::str::FromStr for $name {
            type Err = std::convert::Infallible;

            fn from_str(word: &str) -> Result<Self, Self::Err> {
                Ok(word.into())
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        serde_as_text!($name => serialize_str(as_str), generator => {
            $(#[$doc])*
            #[derive(schemars::JsonSchema)]
            #[allow(dead_code, reason = "only its schema is used")]
            enum Known { $($(#[$variant_doc])* #[serde(rename = $word)] $variant,)* }
            crate::asyncapi::shapes::open_set(<Known as schemars::JsonSchema>::json_schema(generator))
        });
    };
}

/// A public message: `#[non_exhaustive]`, with a `new` that takes the required fields, which come
/// before the `;`. The others may be left out of JSON and start at their defaults.
///
/// `with [process_fields]` also gives it a group of the fields in [`crate::task`].
macro_rules! message {
    ($(#[$doc:meta])* pub struct $name:ident with [$group:ident $(, $others:ident)*] $fields:tt) => {
        $group! { $(#[$doc])* pub struct $name with [$($others),*] $fields }
    };
    (
        $(#[$doc:meta])*
        pub struct $name:ident $(with [])? {
            $($(#[$required_meta:meta])* $required:ident: $required_type:ty,)*
            ;
            $($(#[$optional_meta:meta])* $optional:ident: $optional_type:ty,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
        #[cfg_attr(test, derive(schemars::JsonSchema))]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$required_meta])* pub $required: $required_type,)*
            $($(#[$optional_meta])* #[serde(default)] pub $optional: $optional_type,)*
        }

        impl $name {
            #[allow(clippy::new_without_default, reason = "those with no required field derive it")]
            pub fn new($($required: $required_type),*) -> Self {
                Self { $($required,)* $($optional: Default::default(),)* }
            }
        }
    };
}

/// A group of fields that is written once. With `define` it becomes a struct. Given a message, it adds
/// the optional fields to that, flat, with a getter and a setter for the whole group. The message
/// lists the required ones itself, since they have their places in its `new`.
macro_rules! shared_fields {
    (
        [define]
        $(#[$doc:meta])*
        pub struct $group:ident ($get:ident, $set:ident) {
            $($required:ident: $required_type:ty,)*
            ;
            $($(#[$meta:meta])* $optional:ident: $optional_type:ty,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
        pub struct $group {
            $(pub $required: $required_type,)*
            $(#[serde(default)] pub $optional: $optional_type,)*
        }

        impl $group {
            pub fn new($($required: $required_type),*) -> Self {
                Self { $($required,)* $($optional: Default::default(),)* }
            }
        }
    };
    (
        [$(#[$doc:meta])* pub struct $name:ident with $others:tt { $($own:tt)* }]
        $(#[$group_doc:meta])*
        pub struct $group:ident ($get:ident, $set:ident) {
            $($required:ident: $required_type:ty,)*
            ;
            $($(#[$meta:meta])* $optional:ident: $optional_type:ty,)*
        }
    ) => {
        message! {
            $(#[$doc])*
            pub struct $name with $others { $($own)* $($(#[$meta])* $optional: $optional_type,)* }
        }

        #[doc(hidden)]
        impl $name {
            pub fn $get(&self) -> crate::task::$group {
                crate::task::$group {
                    $($required: self.$required.clone(),)*
                    $($optional: self.$optional.clone(),)*
                }
            }

            pub fn $set(&mut self, whole: crate::task::$group) {
                $(self.$required = whole.$required;)*
                $(self.$optional = whole.$optional;)*
            }
        }
    };
}
