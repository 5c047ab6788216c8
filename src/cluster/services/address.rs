//! Where a worker's gRPC services are, as seen from a process that reaches its coordinator.

use crate::error::{Result, error};
use crate::security::Owner;
use crate::wire::address::{Address, check_host};

impl Address {
    /// The address of a worker, given the host and the port that this coordinator lists for it. An empty host stands
    /// for the coordinator's own. The worker's certificate may bear the cluster's name or the worker's host.
    pub(crate) fn of_worker(&self, host: &str, port: u32) -> Result<Self> {
        let port = u16::try_from(port).map_err(|_| error!(InvalidArgument, "{port} is not a port"))?;
        let host = if host.is_empty() { &self.host } else { host };
        check_host(host)?;
        let mut client_credentials = self.client_credentials.clone();
        client_credentials.tls = client_credentials.tls.map(|(tls, expected)| (tls, expected.or_host(host)));
        Ok(Self { host: host.to_owned(), port, name: None, client_credentials })
    }

    /// The same server, called on behalf of an owner. The default owner needs no naming, since it is the operator's own.
    pub(crate) fn acting_for(&self, owner: Owner) -> Self {
        self.clone().naming_owner(Some(owner).filter(|&owner| owner != Owner::DEFAULT))
    }

    /// The same server, with calls that name an owner. It serves those only for the operator.
    pub(crate) fn naming_owner(mut self, owner: Option<Owner>) -> Self {
        self.client_credentials.acts_for = owner.map(Owner::name);
        self
    }
}

#[cfg(test)]
mod tests {
    use crate::security::Credentials;
    use crate::wire::address::Url;

    #[test]
    fn a_worker_without_a_host_is_at_the_coordinator_s() {
        let coordinator = "[::1]:9".parse::<Url>().unwrap().with(&Credentials::default(), false).unwrap();
        assert_eq!(coordinator.of_worker("", 10).unwrap().to_string(), "http://[::1]:10");
        assert_eq!(coordinator.of_worker("other", 10).unwrap().to_string(), "http://other:10");
    }
}
