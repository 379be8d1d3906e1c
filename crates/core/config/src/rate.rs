//! The rate that a port claims. Programs rank adapters by it, and nothing is paced by it.

use std::fmt;
use std::str::FromStr;

use crate::text::suggest;
use crate::units::parse_rate;

/// The speed of one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneSpeed {
    pub name: &'static str,
    /// As `active_speed_ex` has it.
    pub code: u32,
    mbps: u32,
}

impl LaneSpeed {
    const ALL: [Self; 9] = [
        Self { name: "SDR", code: 1, mbps: 2_500 },
        Self { name: "DDR", code: 2, mbps: 5_000 },
        Self { name: "QDR", code: 4, mbps: 10_000 },
        Self { name: "FDR10", code: 8, mbps: 10_000 },
        Self { name: "FDR", code: 16, mbps: 14_000 },
        Self::EDR,
        Self { name: "HDR", code: 64, mbps: 50_000 },
        Self { name: "NDR", code: 128, mbps: 100_000 },
        Self { name: "XDR", code: 256, mbps: 200_000 },
    ];
    const EDR: Self = Self { name: "EDR", code: 32, mbps: 25_000 };
}

/// The numbers of lanes, each with its code in `active_width`. A bare rate takes the first that fits.
const WIDTHS: [(u32, u8); 5] = [(4, 2), (1, 1), (2, 16), (8, 4), (12, 8)];

/// A link's width and the speed of its lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkRate {
    pub lanes: u32,
    /// As `active_width` has it.
    pub width_code: u8,
    pub speed: LaneSpeed,
}

impl Default for LinkRate {
    fn default() -> Self {
        Self { lanes: 4, width_code: 2, speed: LaneSpeed::EDR }
    }
}

impl LinkRate {
    fn all() -> impl Iterator<Item = Self> {
        WIDTHS.into_iter().flat_map(|(lanes, width_code)| {
            LaneSpeed::ALL.map(|speed| Self { lanes, width_code, speed })
        })
    }

    pub fn from_codes(width: u8, speed: u32) -> Option<Self> {
        Self::all().find(|rate| (rate.width_code, rate.speed.code) == (width, speed))
    }

    pub fn mbps(self) -> u32 {
        self.lanes * self.speed.mbps
    }

    /// The code that a path record has for it, or for the fastest rate below it that has one.
    pub fn code(self) -> u8 {
        /// In Mb/s, by their codes from 2 on (IBTA 15.2.5.16).
        const RATES: [u32; 23] = [
            2_500, 10_000, 30_000, 5_000, 20_000, 40_000, 60_000, 80_000, 120_000, 14_000, 56_000,
            112_000, 168_000, 25_000, 100_000, 200_000, 300_000, 28_000, 50_000, 400_000, 600_000,
            800_000, 1_200_000,
        ];
        let within = (2..).zip(RATES).filter(|&(_, mbps)| mbps <= self.mbps());
        within.max_by_key(|&(_, mbps)| mbps).map_or(2, |(code, _)| code)
    }

    pub(crate) fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        text.split(',').map(str::parse).collect()
    }
}

/// Takes `4X EDR`, a rate such as `100Gbit`, or both as sysfs writes them.
impl FromStr for LinkRate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let in_brackets = text.split_once('(').and_then(|(_, rest)| rest.split_once(')'));
        let text = in_brackets.map_or(text, |(inside, _)| inside).trim();
        let name = text.replace([' ', '-'], "").to_ascii_uppercase();
        let bits = [text, &format!("{text}bit"), &format!("{text}Gbit")]
            .into_iter()
            .find_map(|rate| parse_rate(&rate.replace("/sec", "/s")).filter(|&it| it >= 1_000_000));
        let is_meant = |rate: &Self| {
            name == rate.to_string().replace(' ', "")
                || bits == Some(u64::from(rate.mbps()) * 1_000_000)
        };
        Self::all().find(is_meant).ok_or_else(|| {
            let nearest = match bits {
                Some(bits) => Self::all()
                    .min_by_key(|rate| u64::from(rate.mbps()).abs_diff(bits / 1_000_000))
                    .map(|it| format!("; the nearest is `{}Gbit`", f64::from(it.mbps()) / 1e3)),
                None => None,
            };
            let nearest =
                nearest.unwrap_or_else(|| suggest(text, Self::all().map(|it| it.to_string())));
            format!("expected a link's rate, such as 25Gbit, or its lanes, such as 4X HDR{nearest}")
        })
    }
}

impl fmt::Display for LinkRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}X {}", self.lanes, self.speed.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_may_be_written_in_several_ways() {
        let parsed = |text: &str| text.parse::<LinkRate>().map(|rate| rate.to_string());
        for text in ["100", "100G", "100Gbit", "100 Gb/s", "4x edr", "100 Gb/sec (4X EDR)"] {
            assert_eq!(parsed(text).as_deref(), Ok("4X EDR"), "{text}");
        }
        assert_eq!(parsed("25Gbit").as_deref(), Ok("1X EDR"));
        assert_eq!(parsed("2X HDR").as_deref(), Ok("2X HDR"));
        assert!(parsed("24Gbit").unwrap_err().ends_with("the nearest is `25Gbit`"));
        assert!(parsed("3X EDR").is_err() && parsed("").is_err());
    }
}
