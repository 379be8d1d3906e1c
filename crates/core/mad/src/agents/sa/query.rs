//! What a query asks for: a record, of which a mask says which components count (IBTA 15.4.4).

use crate::Field;
use crate::attributes::administration;
use crate::mad::Mad;

/// The selector that goes with a value in a response.
pub const EXACTLY: u8 = 2;

/// The rates of a path in Mbit/s, by their codes from 2 on.
const RATES: [u32; 23] = [
    2_500, 10_000, 30_000, 5_000, 20_000, 40_000, 60_000, 80_000, 120_000, 14_000, 56_000, 112_000,
    168_000, 25_000, 100_000, 200_000, 300_000, 28_000, 50_000, 400_000, 600_000, 800_000,
    1_200_000,
];

pub fn rate_of(code: u8) -> u32 {
    usize::from(code).checked_sub(2).and_then(|index| RATES.get(index)).copied().unwrap_or(0)
}

/// The codes of the rates that a link can carry, fastest first.
pub fn rates_up_to(mbps: u32) -> Vec<u8> {
    let mut codes: Vec<u8> = (2..).zip(RATES).filter(|it| it.1 <= mbps).map(|it| it.0).collect();
    codes.sort_by_key(|&code| std::cmp::Reverse(rate_of(code)));
    codes
}

#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub mask: u64,
    pub record: &'a [u8],
}

impl<'a> Query<'a> {
    pub fn of(request: &'a Mad) -> Self {
        Self { mask: administration::COMPONENTS.get(&request.0) as u64, record: request.data() }
    }

    pub fn get(self, field: Field) -> Option<u128> {
        field.is_in(self.mask).then(|| field.get(self.record))
    }

    pub fn has_all(self, fields: &[Field]) -> bool {
        fields.iter().all(|field| field.is_in(self.mask))
    }

    pub fn without(self, fields: &[Field]) -> Self {
        Self { mask: fields.iter().fold(self.mask, |mask, it| mask & !it.component()), ..self }
    }

    /// Whether `record`, whose columns have these `widths`, has every component that is asked for.
    pub fn matches(self, widths: &[usize], record: &[u8]) -> bool {
        let asked = (0..widths.len()).filter(|index| self.mask >> index & 1 != 0);
        asked.into_iter().all(|index| Field::nth(widths, index).is_equal(self.record, record))
    }

    /// The first of the `offered` codes that suits a selector and its value. `size` orders them.
    pub fn select(
        self,
        [selector, value]: [Field; 2],
        offered: impl IntoIterator<Item = u8>,
        size: impl Fn(u8) -> u32,
    ) -> Option<u8> {
        offered.into_iter().find(|&code| {
            let (Some(selector), Some(value)) = (self.get(selector), self.get(value)) else {
                return true;
            };
            let order = size(code).cmp(&size(value as u8));
            [order.is_gt(), order.is_lt(), order.is_eq(), true][selector as usize]
        })
    }
}
