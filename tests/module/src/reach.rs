//! Disks that cannot reach the GPU. Each inner module needs another kind of guest.

mod switch {
    use crate::rig::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_disk_behind_the_switch_goes_direct_and_one_outside_is_refused() {
        let (rig, near, far) = (Rig::new(), disk("a"), disk("far"));
        rig.enable(&near, "");
        rig.check_both_ways(&open(near), 0, MIB);
        rig.check_refused(Read, &open(&far), Refusal::Unreachable);
        assert_eq!(errno_of(rig.try_enable(&far, "")), libc::EOPNOTSUPP);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_mirror_with_one_unreachable_leg_is_never_enabled_or_tried() {
        let (rig, far) = (Rig::new(), disk("far"));
        let array = Array::new(1, &[&disk("a"), &far]);
        assert_eq!(
            errno_of(rig.try_enable(array.node, "mirror-writes")),
            libc::EOPNOTSUPP
        );
        let (file, buffer) = (open(array.node), rig.buffer(0, 4096));
        let verdict = rig.query(&file);
        let faulty = verdict.legs().filter(|leg| leg.refusal.is_some());
        assert!(faulty.map(|leg| leg.number).eq([Some(number(&far))]));
        let write = io(Write, &file, 0, &buffer, 0, 4096);
        assert_eq!(
            rig.module.trial().transfer(write),
            refused(Refusal::Unreachable)
        );
    }

    #[test]
    #[ignore = "needs the lab"]
    fn an_unreachable_leg_that_joins_later_stops_the_writes() {
        let rig = Rig::new();
        let array = Array::new(1, &[&disk("a"), "missing"]);
        let file = open(array.node);
        rig.enable(array.node, "mirror-writes");
        rig.check_write(&file, 0, 64 * KIB);
        sh(&format!("mdadm -q {} --add {}", array.node, disk("far")));
        rig.check_refused(Write, &file, Refusal::Unreachable);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn one_unreachable_path_refuses_the_namespace() {
        Rig::new().check_refused(Read, &open(disk("multi")), Refusal::Unreachable);
    }
}

mod translated {
    use crate::rig::*;

    /// Only P2PDMA gives out bus addresses. Other DMA goes up to the IOMMU, past the switch.
    #[test]
    #[ignore = "needs the lab"]
    fn behind_an_iommu_a_switch_helps_only_with_p2pdma() {
        let refusal = if has_p2pdma() {
            Refusal::NotEnabled
        } else {
            Refusal::Unreachable
        };
        Rig::new().check_refused(Read, &open(disk("nvme")), refusal);
    }
}

mod bounce {
    use std::os::fd::AsFd;

    use crate::rig::*;

    #[test]
    #[ignore = "needs the lab"]
    fn forced_swiotlb_is_refused() {
        let rig = Rig::new();
        let verdict = rig.query(&open(disk("nvme")));
        assert_eq!(verdict.allows(Read), Err(Refusal::BounceForced));
        let dmabuf = rig.gpu.export(&[[0, MIB]]);
        let trial = rig.module.trial();
        let registered = trial.register(dmabuf.as_fd(), rig.gpu.address, MIB);
        assert!(
            matches!(registered, Err(Error::Refused(Refusal::BounceForced))),
            "{registered:?}"
        );
    }
}

mod narrow {
    use crate::rig::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_controller_whose_addresses_end_below_the_bar_is_refused() {
        let limit = "/sys/module/lab_exporter/parameters/nvme_dma_limit";
        let _unload = (!std::fs::exists(limit).unwrap()).then(|| {
            sh("insmod $LAB_EXPORTER");
            Undo("rmmod lab_exporter".into())
        });
        sh(&format!("echo 0xfffffffff >{limit}"));
        let _lift = Undo(format!("echo 0 >{limit}"));
        let (rig, node) = (Rig::new(), disk("a"));
        rig.check_refused(Read, &open(&node), Refusal::Unreachable);
        assert_eq!(errno_of(rig.try_enable(&node, "")), libc::EOPNOTSUPP);
    }
}
