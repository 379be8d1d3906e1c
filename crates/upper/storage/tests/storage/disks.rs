//! A disk's identity, and whom it shares its file with.

use std::fs::{self, File};
use std::path::Path;

use softverbs::Fabric;
use softverbs_storage::*;

use crate::NAME;

fn open(path: &Path, is_read_only: bool) -> Result<Disk> {
    Disk::open(path, &DiskOptions::new().read_only(is_read_only))
}

fn image() -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(4096).unwrap();
    file
}

#[test]
fn a_serial_number_follows_its_image() {
    for parent in [std::env::temp_dir(), "/dev/shm".into()] {
        let folder = tempfile::tempdir_in(parent).unwrap();
        let [first, renamed] = ["first", "renamed"].map(|name| folder.path().join(name));
        let serial = |path| open(path, false).unwrap().serial().clone();
        fs::write(&first, [1; 4096]).unwrap();
        let own = serial(&first);
        fs::rename(&first, &renamed).unwrap();
        fs::write(&renamed, [2; 8192]).unwrap();
        assert_eq!([&serial(&renamed), open(&renamed, true).unwrap().serial()], [&own, &own]);
        fs::copy(&renamed, &first).unwrap();
        assert_ne!(serial(&first), own);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}

#[test]
fn a_serial_number_that_spells_an_naa_identifier_is_that_identifier() {
    let serials = ["3123456789abcdef", "6001405123456789ABCDEF0123456789", "A-1", &"x".repeat(128)];
    let files = serials.map(|_| image());
    let disks = files.iter().zip(serials);
    let disks =
        disks.map(|(it, text)| open(it.path(), true).unwrap().with_serial(text.parse().unwrap()));
    let mut target =
        Target::new(disks.collect(), TargetOptions::new(NAME.parse().unwrap())).unwrap();
    let device = Fabric::new().unwrap().device().unwrap();
    let url = target.listen(&device, Protocol::Srp, (Fabric::ADDRESS, 0).into()).unwrap();
    let mut session = Session::connect(&device, &url, &Default::default()).unwrap();
    for (lun, serial) in (0u8..).zip(serials) {
        let [number, designators] = [0x80, 0x83].map(|page| {
            let reply = session.execute(lun.into(), &[0x12, 1, page, 0, 255], Data::In(255));
            reply.unwrap().into_data().unwrap().split_off(4)
        });
        let (naa, rest) = designators[4..].split_at(designators[3].into());
        let naa: String = naa.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!((&number[..], &rest[12..]), (serial.as_bytes(), serial.as_bytes()));
        assert!(if lun < 2 {
            naa == serial.to_lowercase()
        } else {
            naa.len() == 16 && naa.starts_with('3')
        });
    }
}

#[test]
fn readers_share_an_image_and_keep_writers_off_it() {
    let file = image();
    let readers = [(); 2].map(|()| open(file.path(), true).unwrap());
    assert!(open(file.path(), false).unwrap_err().to_string().contains("already served"));
    assert!(Claim::new(file.path(), Purpose::Replace).is_err());
    File::open(&file).unwrap().try_lock_shared().unwrap();
    let twice = Target::new(readers.into(), TargetOptions::new(NAME.parse().unwrap()));
    assert!(twice.unwrap_err().to_string().contains("LUNs 0 and 1 have the same serial number"));
    open(file.path(), false).unwrap();
}
