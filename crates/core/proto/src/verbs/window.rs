//! Memory windows: keys that open part of a region to peers for a while (IBTA 10.6.7).

use softverbs_wire::{Key, Qpn};

use super::{Access, KeyError, Memory, PdId, Place, Region};

/// Numeric values are those of libibverbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum WindowType {
    /// Open through every QP of its PD, until it is bound again.
    One = 1,
    /// Open through the QP that bound it, until it is invalidated.
    Two = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bind {
    /// The window's next key, which differs from its others only in the low byte.
    pub rkey: Key,
    pub region: Key,
    /// Under the region's key.
    pub addr: u64,
    /// A length of 0 unbinds a window of type 1.
    pub len: u64,
    pub access: Access,
    /// Peers name the window's first byte by 0 and not by `addr`.
    pub zero_based: bool,
}

impl Bind {
    /// The rights that the region must have.
    pub fn needs(&self) -> Access {
        let mut needs = Access::MW_BIND;
        needs.set(Access::LOCAL_WRITE, self.access.intersects(Access::CHANGING));
        needs
    }
}

/// A request that is carried out where it is posted, in its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyChange {
    Bind(Bind),
    Invalidate(Key),
}

#[derive(Clone, Copy, Debug)]
struct Binding {
    region: Key,
    start: u64,
    /// What peers see.
    view: Region,
    qp: Qpn,
}

#[derive(Clone, Copy, Debug)]
pub struct Window {
    kind: WindowType,
    pd: PdId,
    key: Key,
    binding: Option<Binding>,
}

impl Window {
    pub const fn new(kind: WindowType, pd: PdId, key: Key) -> Self {
        Self { kind, pd, key, binding: None }
    }

    /// That of its latest bind.
    pub const fn key(&self) -> Key {
        self.key
    }

    /// The key of the region that it is bound to.
    pub fn region(&self) -> Option<Key> {
        self.binding.map(|binding| binding.region)
    }

    /// Binds it through the QP `qp` of domain `pd`, or changes nothing.
    pub fn bind(
        &mut self,
        regions: &impl Memory,
        (pd, qp): (PdId, Qpn),
        bind: &Bind,
    ) -> Result<(), KeyError> {
        let allowed = match self.kind {
            WindowType::One => !bind.zero_based,
            WindowType::Two => self.binding.is_none() && bind.len > 0,
        };
        if pd != self.pd {
            return Err(KeyError::Domain);
        }
        if !allowed {
            return Err(KeyError::WindowState);
        }
        let &Bind { rkey, region, addr, len, .. } = bind;
        let access = bind.access & (Access::REMOTE_READ | Access::CHANGING);
        if len > 0 {
            regions.check(&Place { pd, key: region, addr, needs: bind.needs() }, len)?;
        }
        let view = Region { pd, access, iova: if bind.zero_based { 0 } else { addr }, len };
        self.binding = (len > 0).then_some(Binding { region, start: addr, view, qp });
        self.key = rkey;
        Ok(())
    }

    /// Frees a window of type 2. A peer, whose request came `through` a QP, may do that only where
    /// it could use the window.
    pub fn invalidate(&mut self, pd: PdId, key: Key, through: Option<Qpn>) -> Result<(), KeyError> {
        if key != self.key {
            Err(KeyError::Unknown)
        } else if pd != self.pd {
            Err(KeyError::Domain)
        } else if self.kind == WindowType::One {
            Err(KeyError::WindowState)
        } else if through.zip(self.binding).is_some_and(|(qp, binding)| qp != binding.qp) {
            Err(KeyError::OtherQp)
        } else {
            self.binding = None;
            Ok(())
        }
    }

    /// Where in its region a peer's access through `qp` leads. The window's rights replace the
    /// region's, so the answer asks for none.
    pub fn translate(&self, place: &Place, len: u64, qp: Qpn) -> Result<Place, KeyError> {
        let is_rkey = place.key == self.key && place.needs.intersects(Access::REMOTE);
        let binding = self.binding.filter(|_| is_rkey).ok_or(KeyError::Unknown)?;
        if self.kind == WindowType::Two && qp != binding.qp {
            return Err(KeyError::OtherQp);
        }
        let addr = binding.start + binding.view.locate(place, len)?;
        Ok(Place { pd: self.pd, key: binding.region, addr, needs: Access::empty() })
    }
}
