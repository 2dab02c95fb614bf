//! The three column types that both databases share: `BIGINT`, `TEXT` and `BYTEA`.

use sidework_proto::{Result, fail};

#[derive(Clone, Copy, Debug)]
pub enum Param<'a> {
    Int(Option<i64>),
    Text(Option<&'a str>),
    Bytes(&'a [u8]),
}

macro_rules! params {
    ($($type:ty => |$value:ident| $param:expr;)*) => {$(
        impl<'a> From<$type> for Param<'a> {
            fn from($value: $type) -> Self {
                $param
            }
        }
    )*};
}

params! {
    i64 => |number| Param::Int(Some(number));
    Option<i64> => |number| Param::Int(number);
    bool => |flag| Param::Int(Some(flag.into()));
    &'a str => |text| Param::Text(Some(text));
    &'a String => |text| Param::Text(Some(text));
    Option<&'a str> => |text| Param::Text(text);
    &'a [u8] => |bytes| Param::Bytes(bytes);
    &'a Vec<u8> => |bytes| Param::Bytes(bytes);
}

/// Builds a statement's parameters: `args![id, count]`.
#[macro_export]
macro_rules! args {
    ($($value:expr),* $(,)?) => { &[$($crate::Param::from($value)),*] };
}

#[derive(Debug)]
pub(crate) enum Cell {
    Null,
    Int(i64),
    Bytes(Vec<u8>),
}

#[derive(Debug)]
pub struct Row(pub(crate) Vec<Cell>);

impl Row {
    pub fn int(&self, column: usize) -> Result<i64> {
        match self.0.get(column) {
            Some(Cell::Int(number)) => Ok(*number),
            _ => fail!(RecordUnreadable, "a stored number is damaged"),
        }
    }

    pub fn bytes(&self, column: usize) -> Result<&[u8]> {
        match self.0.get(column) {
            Some(Cell::Bytes(bytes)) => Ok(bytes),
            _ => fail!(RecordUnreadable, "a stored value is damaged"),
        }
    }

    pub fn text(&self, column: usize) -> Result<String> {
        Ok(String::from_utf8_lossy(self.bytes(column)?).into_owned())
    }
}
