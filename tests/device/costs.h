#pragma once

// The model behind the timeline: round figures for a recent GPU on a fast network, in seconds.

namespace checking::cost {

constexpr double kLaunch = 2e-6;
constexpr double kCollective = 15e-6;
constexpr double kByteOfMemory = 1 / 2e12;
constexpr double kByteOverLink = 1 / 50e9;
constexpr double kByteToHost = 1 / 25e9;
/// A test has few tokens, so a matrix product is charged as if it had this many times as many.
constexpr double kTokenScale = 2048;
constexpr double kMultiplyAdd = kTokenScale / 200e12;

}  // namespace checking::cost
