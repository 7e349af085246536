// Package kernel holds the tests that boot other kernels.
package kernel
