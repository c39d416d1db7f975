//! The address of a PCI function.

use std::{fmt, str::FromStr};

/// A PCI function's address, written `0000:3b:00.0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PciAddress {
    /// The PCI segment.
    pub domain: u32,
    /// The bus within the domain.
    pub bus: u8,
    /// The device on the bus, below 32.
    pub device: u8,
    /// The function of the device, below 8.
    pub function: u8,
}

impl FromStr for PciAddress {
    type Err = String;

    /// Accepts upper and lower case, and a domain of up to eight digits or none.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(text)
            .ok_or_else(|| format!("{text:?} is not a PCI address; write it like 0000:3b:00.0"))
    }
}

fn parse(text: &str) -> Option<PciAddress> {
    let field = |digits: &str, max: u32| {
        let plain = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        let value = u32::from_str_radix(digits, 16).ok()?;
        (plain && value <= max).then_some(value)
    };
    let (rest, function) = text.rsplit_once('.')?;
    let (rest, device) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    Some(PciAddress {
        domain: field(domain, u32::MAX)?,
        bus: field(bus, 0xff)? as u8,
        device: field(device, 0x1f)? as u8,
        function: field(function, 7)? as u8,
    })
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!(
            "{:04x}:{:02x}:{:02x}.{:x}",
            self.domain, self.bus, self.device, self.function
        ))
    }
}

impl serde::Serialize for PciAddress {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for PciAddress {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_prints_as_sysfs_does() {
        for text in ["0000:3b:1f.7", "00000000:3B:1F.7", "3b:1f.7"] {
            let address: PciAddress = text.parse().unwrap();
            assert_eq!(address.to_string(), "0000:3b:1f.7");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "3b", "0:100:0.0", "0:0:20.0", "0:0:0.8", "+0:0:0.0"] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }
}
