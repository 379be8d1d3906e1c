//! The options of `run` and `env` that concern SDP.

use clap::Args;
use softverbs_config::Config;
use softverbs_sdp::Rules;

use crate::failure::Failure;
use crate::options::Optional;

#[derive(Args)]
#[command(next_help_heading = "SDP options")]
pub struct SdpOptions {
    /// Move the TCP connections of these servers onto SDP where the peer has it:
    /// [!][connect=|listen=]ADDRESS[/BITS][:PORT[-PORT]], such as '*:5201' or 10.0.0.0/8
    #[arg(long, value_name = "RULE", env = Rules::VARIABLE)]
    sdp: Vec<String>,
    /// Let the peer fetch blocking writes of this length or more by RDMA Read; 0 for never
    /// [default: 262144]
    #[arg(long, value_name = "BYTES", env = Rules::ZERO_COPY_VARIABLE)]
    sdp_zero_copy: Option<Optional<usize>>,
}

impl SdpOptions {
    /// The variables that carry these options to the libraries.
    pub fn variables(&self, config: &Config) -> Result<Vec<(&'static str, String)>, Failure> {
        let rules = (!self.sdp.is_empty()).then(|| self.sdp.join(","));
        // An empty rule turns off those of an outer job.
        if let Some(rules) = rules.as_ref().filter(|rules| !rules.is_empty()) {
            rules.parse::<Rules>().map_err(|error| Failure::new(format!("--sdp: {error}")))?;
            if config.devices.iter().all(|device| device.is_iwarp()) {
                let reason = "--sdp needs --transport roce, as iWARP has no ports apart from TCP's";
                return Err(Failure::new(reason));
            }
        }
        let zero_copy =
            self.sdp_zero_copy.map(|len| len.0.map(|len| len.to_string()).unwrap_or_default());
        let all = [(Rules::VARIABLE, rules), (Rules::ZERO_COPY_VARIABLE, zero_copy)];
        Ok(all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect())
    }
}
