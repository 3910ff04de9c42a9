#include "common/handshake.h"

#include <gtest/gtest.h>

#include "common/settings.h"
#include "common/version.h"

namespace flashcomm {
namespace {

TEST(Settings, AreReadAsPeopleTypeThem) {
  for (const char* text : {"on", " ON\r\n", "1", "True", "\xef\xbb\xbf\"yes\" ", "'On'\xc2\xa0"}) {
    EXPECT_EQ(normalize(text), "on") << text;
  }
  EXPECT_EQ(normalize("FALSE"), "off");
  EXPECT_EQ(normalize(" \"\" "), "");
  EXPECT_EQ(normalize("o n"), "o n");
}

TEST(Settings, AnIntegerMustBeWholeAndInRange) {
  EXPECT_EQ(parse_integer("A", " '016'\r", 1, 16), 16);
  for (const char* text : {"0", "17", "1.5", "on", "None"})
    EXPECT_THROW(parse_integer("A", text, 1, 16), std::invalid_argument);
}

TEST(Handshake, KeepsItsReleasedForm) {
  EXPECT_EQ(sizeof(Handshake), 1024);
  EXPECT_STREQ(Handshake({{"A", "1"}, {"B", "on"}}).lines, "A=1\nB=on\n");
}

TEST(Handshake, TheFirstDifferenceIsNamed) {
  const Handshake ours({{"build", "0.1.0+aa"}, {"A", "1"}}), newer({{"build", "0.1.0+bb"}, {"B", "2"}, {"A", "3"}});
  EXPECT_EQ(first_difference({ours, ours, ours}), "");
  EXPECT_EQ(first_difference({ours, ours, newer}), "build is '0.1.0+aa' on rank 0 but '0.1.0+bb' on rank 2");
}

TEST(Handshake, ARankMayLackOne) {
  const Handshake none(Settings{{"A", "1"}}), on({{"A", "1"}, {"B", "on"}}), off({{"A", "1"}, {"B", "off"}});
  EXPECT_EQ(first_difference({none, on, none}), "");
  EXPECT_EQ(first_difference({none, on, off}), "B is 'on' on rank 1 but 'off' on rank 2");
}

TEST(Handshake, AnOddValueCannotHideTheNext) {
  const std::string odd = "x\nB=1\n" + std::string(5000, '=');
  EXPECT_EQ(first_difference({Handshake({{"A", odd}, {"B", "1"}}), Handshake({{"A", odd}, {"B", "2"}})}),
            "B is '1' on rank 0 but '2' on rank 1");
}

TEST(Handshake, TheBuildNameHasAVersionAndADigest) {
  const std::string name = build_name();
  EXPECT_EQ(name.find('+'), name.size() - 9) << name;
  EXPECT_EQ(name.find_first_not_of("0123456789."), name.find('+')) << name;
}

}  // namespace
}  // namespace flashcomm
