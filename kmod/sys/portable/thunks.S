/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The Rust object always calls the return and retpoline thunks. A kernel that was built without a
 * mitigation lacks its thunk, so this file supplies a plain one.
 */

#include <linux/linkage.h>

	.text

#if !defined(CONFIG_RETHUNK) && !defined(CONFIG_MITIGATION_RETHUNK)
SYM_FUNC_START(__x86_return_thunk)
	ret
	int3
SYM_FUNC_END(__x86_return_thunk)
#endif

#if !defined(CONFIG_RETPOLINE) && !defined(CONFIG_MITIGATION_RETPOLINE)
SYM_FUNC_START(__x86_indirect_thunk_r11)
	jmp *%r11
	int3
SYM_FUNC_END(__x86_indirect_thunk_r11)
#endif
